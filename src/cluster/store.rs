//! The store: the folder or the bucket in which names and background runs are durable.
//!
//! Every call has a time limit, and every file appears whole or not at all.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutPayload, WriteMultipart};

use crate::error::{Error, Quoted, Result, error, require};
use crate::system::id::Id;

/// How long one call to the store may take. None moves more than a few parts.
const CALL_TIME_MAX: Duration = Duration::from_secs(60);
/// The size of the parts in which a file is read and written. S3 takes no part under 5 MiB.
const PART_BYTES: u64 = 8 << 20;
/// S3 takes no more parts for one file.
const PARTS_MAX: u64 = 10_000;
const PARTS_AT_ONCE: usize = 2;
/// What reading or writing one file holds in memory.
pub(crate) const TRANSFER_BYTES: u64 = (PARTS_AT_ONCE as u64 + 1) * PART_BYTES;

/// The file by which one coordinator has the store. Two would give one number to two versions, and remove each other's files.
const LOCK_PATH: &str = ".lock";

/// A file of the store.
pub(crate) struct StoredFile {
    pub(crate) path: String,
    pub(crate) bytes: u64,
}

/// Clones share their connections. Paths are relative to the store, with `/` between their parts.
#[derive(Clone)]
pub(crate) struct Store {
    objects: Arc<dyn ObjectStore>,
    url: String,
    /// Set if it is a folder, which only the coordinator need see.
    folder: Option<PathBuf>,
    /// Set once a coordinator has taken the bucket: the random text that it has written to [`LOCK_PATH`].
    mark: Arc<OnceLock<String>>,
}

impl Store {
    /// Takes a folder, which it makes if need be, or a URL. A bucket is not asked anything yet.
    pub(crate) fn open(url: &str) -> Result<Self> {
        let (scheme, place) = url.split_once("://").unwrap_or(("file", url));
        if scheme != "file" {
            return Ok(Self {
                objects: open_bucket(url, scheme, place)?,
                url: url.to_owned(),
                folder: None,
                mark: Arc::default(),
            });
        }
        require!(!place.is_empty(), "the store's folder has no name");
        let unusable =
            |cause: io::Error| error!(Io, "cannot use the folder {} as a store: {cause}", Quoted(place));
        std::fs::create_dir_all(place).and_then(|()| tempfile::tempfile_in(place)).map_err(unusable)?;
        let files = LocalFileSystem::new_with_prefix(place).map_err(failure)?.with_fsync(true);
        Ok(Self {
            objects: Arc::new(files),
            url: url.to_owned(),
            folder: Some(place.into()),
            mark: Arc::default(),
        })
    }

    /// Locks a folder until the file is dropped.
    pub(crate) fn lock_folder(&self) -> Result<Option<std::fs::File>> {
        let Some(folder) = &self.folder else { return Ok(None) };
        let file = std::fs::File::create(folder.join(LOCK_PATH))
            .map_err(|cause| error!(Io, "cannot lock the store: {cause}"))?;
        match file.try_lock() {
            Err(std::fs::TryLockError::WouldBlock) => {
                Err(error!(FailedPrecondition, "another coordinator is using the store"))
            }
            // Some network file systems have no locks.
            _ => Ok(Some(file)),
        }
    }

    /// Takes a bucket from any coordinator that has it. A bucket cannot tell whether that one lives, so the later one wins.
    pub(crate) async fn take_bucket(&self) -> Result<()> {
        if self.folder.is_none() {
            // A write that was given up may still arrive, so every try has the same mark.
            let mark = self.mark.get_or_init(|| Id::random().to_string()).clone();
            limited(self.objects.put(&checked(LOCK_PATH)?, mark.into())).await?;
        }
        Ok(())
    }

    /// Fails with `FailedPrecondition` if this coordinator has taken the bucket, and another has since.
    pub(crate) async fn check_bucket_is_own(&self) -> Result<()> {
        let Some(own) = self.mark.get() else { return Ok(()) };
        let location = checked(LOCK_PATH)?;
        let is_own = async {
            match self.objects.get_range(&location, 0..own.len() as u64).await {
                Err(object_store::Error::NotFound { .. }) => {
                    self.objects.put(&location, own.clone().into()).await.map(|_| true)
                }
                outcome => outcome.map(|mark| mark == *own),
            }
        };
        if limited(is_own).await? {
            return Ok(());
        }
        Err(error!(
            FailedPrecondition,
            "another coordinator has taken the store; restart this one to take it back"
        ))
    }

    /// The URL by which workers reach it, unless it is a folder.
    pub(crate) fn bucket_url(&self) -> Option<&str> {
        self.folder.is_none().then_some(&self.url)
    }

    /// "folder", or the URL's scheme.
    pub(crate) fn kind(&self) -> &str {
        self.bucket_url().and_then(|url| url.split_once(':')).map_or("folder", |(scheme, _)| scheme)
    }

    /// If this succeeds, every later coordinator finds the file: none had taken the bucket when the file was there.
    pub(crate) async fn put(&self, path: &str, bytes: impl Into<PutPayload>) -> Result<()> {
        self.check_bucket_is_own().await?;
        limited(self.objects.put(&checked(path)?, bytes.into())).await?;
        self.check_bucket_is_own().await
    }

    /// Writes a file of this many bytes from its pieces. A write that fails leaves nothing.
    pub(crate) async fn write(
        &self,
        path: &str,
        bytes: u64,
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        if bytes <= PART_BYTES {
            return self.put(path, PutPayload::from_iter(pieces.try_collect::<Vec<_>>().await?)).await;
        }
        let upload = limited(self.objects.put_multipart(&checked(path)?)).await?;
        let part_bytes = PART_BYTES.max(bytes.div_ceil(PARTS_MAX)) as usize;
        let (mut file, mut pieces) = (WriteMultipart::new_with_chunk_size(upload, part_bytes), pin!(pieces));
        let send = async {
            while let Some(piece) = pieces.try_next().await? {
                limited(file.wait_for_capacity(PARTS_AT_ONCE)).await?;
                file.put(piece);
            }
            limited(file.wait_for_capacity(0)).await
        };
        if let Err(cause) = send.await {
            drop(limited(file.abort()).await);
            return Err(cause);
        }
        limited(file.finish()).await.map(drop)
    }

    /// The bytes of a range, in parts. It fails if the file ends before the range does.
    pub(crate) fn read(
        &self,
        path: &str,
        range: Range<u64>,
    ) -> impl Stream<Item = Result<Bytes>> + Send + use<> {
        let (objects, path, end) = (Arc::clone(&self.objects), path.to_owned(), range.end);
        let read_part = move |start: u64| {
            let (objects, path, part) =
                (Arc::clone(&objects), path.clone(), start..end.min(start + PART_BYTES));
            async move {
                let bytes = limited(objects.get_range(&checked(&path)?, part.clone())).await?;
                if bytes.len() as u64 == part.end - part.start {
                    return Ok(bytes);
                }
                Err(error!(Io, "the store's file {} is cut short", Quoted(&path)))
            }
        };
        stream::iter(range.step_by(PART_BYTES as usize)).map(read_part).buffered(PARTS_AT_ONCE)
    }

    /// The bytes of a range, whose size the caller has checked.
    pub(crate) async fn get(&self, path: &str, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(self.read(path, range).try_collect::<Vec<_>>().await?.concat())
    }

    /// The files and the folders that lie directly in a folder.
    pub(crate) async fn list(&self, folder: &str) -> Result<(Vec<StoredFile>, Vec<String>)> {
        let listed = limited(self.objects.list_with_delimiter(Some(&checked(folder)?))).await?;
        let files =
            listed.objects.into_iter().map(|it| StoredFile { path: it.location.into(), bytes: it.size });
        Ok((files.collect(), listed.common_prefixes.into_iter().map(String::from).collect()))
    }

    /// The files in a folder and in all below it.
    pub(crate) async fn list_all(&self, folder: &str) -> Result<Vec<StoredFile>> {
        let (mut listed, mut files) = (self.objects.list(Some(&checked(folder)?)), Vec::new());
        while let Some(file) = limited(listed.try_next()).await? {
            files.push(StoredFile { path: file.location.into(), bytes: file.size });
        }
        Ok(files)
    }

    /// A file that is not there is no error.
    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        let location = checked(path)?;
        self.check_bucket_is_own().await?;
        let deleted = async {
            match self.objects.delete(&location).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                outcome => outcome,
            }
        };
        limited(deleted).await?;
        // Without this, a file that was deleted could come back after a loss of power.
        let Some(parent) = self.folder.as_ref().and_then(|it| Some(it.join(path).parent()?.to_owned()))
        else {
            return Ok(());
        };
        on_a_thread(move || std::fs::File::open(parent).map_or(Ok(()), |folder| folder.sync_all())).await
    }

    /// In a folder, removes from below `path` what a listing does not show: files that were being written when a
    /// coordinator died, and folders that are empty. Nothing may be writing there.
    pub(crate) async fn remove_unfinished(&self, path: &str) -> Result<()> {
        fn remove(folder: &std::path::Path) {
            for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
                let name = entry.file_name();
                let suffix = name.to_str().and_then(|name| name.rsplit_once('#'));
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    remove(&entry.path());
                } else if suffix.is_some_and(|(_, number)| number.parse::<u64>().is_ok()) {
                    drop(std::fs::remove_file(entry.path()));
                }
            }
            drop(std::fs::remove_dir(folder));
        }
        let Some(folder) = self.folder.as_ref().map(|folder| folder.join(path)) else { return Ok(()) };
        on_a_thread(move || {
            remove(&folder);
            Ok(())
        })
        .await
    }
}

/// Fails unless the path stays within the store.
fn checked(path: &str) -> Result<Path> {
    Path::parse(path)
        .map_err(|cause| error!(InvalidArgument, "{} is not a path in the store: {cause}", Quoted(path)))
}

async fn limited<T>(call: impl Future<Output = object_store::Result<T>>) -> Result<T> {
    let late = |_| error!(Io, "the store did not answer for {} seconds", CALL_TIME_MAX.as_secs());
    tokio::time::timeout(CALL_TIME_MAX, call).await.map_err(late)?.map_err(failure)
}

async fn on_a_thread(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> Result<()> {
    let done = async { tokio::task::spawn_blocking(work).await.unwrap_or_else(|cause| Err(cause.into())) };
    limited(async {
        done.await.map_err(|it| object_store::Error::Generic { store: "folder", source: it.into() })
    })
    .await
}

/// Its kind is `Io` and not `Unavailable`, since the library has tried again already.
fn failure(cause: object_store::Error) -> Error {
    let causes = std::iter::successors(Some(&cause as &dyn std::error::Error), |it| it.source());
    let root = causes.filter_map(|it| it.downcast_ref::<io::Error>()).last();
    match root {
        Some(root) if matches!(root.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
            error!(ResourceExhausted, "the store is full: {root}")
        }
        Some(root) if !cause.to_string().contains(&root.to_string()) => {
            error!(Io, "the store failed: {cause}: {root}")
        }
        _ => error!(Io, "the store failed: {cause}"),
    }
}

/// The bucket's address and its keys come from the variables that each cloud's own tools read.
#[cfg(feature = "cloud")]
fn open_bucket(url: &str, scheme: &str, place: &str) -> Result<Arc<dyn ObjectStore>> {
    use object_store::aws::AmazonS3Builder;
    use object_store::azure::MicrosoftAzureBuilder;
    use object_store::gcp::GoogleCloudStorageBuilder;
    use object_store::prefix::PrefixStore;

    // It fails if the process has chosen its cryptography already, which is as good.
    #[allow(deprecated, reason = "the other provider takes minutes to build")]
    drop(rustls::crypto::ring::default_provider().install_default());
    let retry =
        object_store::RetryConfig { max_retries: 4, retry_timeout: CALL_TIME_MAX / 3, ..Default::default() };
    fn boxed(store: impl ObjectStore) -> Box<dyn ObjectStore> {
        Box::new(store)
    }
    let bucket = match scheme {
        "s3" => AmazonS3Builder::from_env().with_url(url).with_retry(retry).build().map(boxed),
        "gs" => GoogleCloudStorageBuilder::from_env().with_url(url).with_retry(retry).build().map(boxed),
        "az" => MicrosoftAzureBuilder::from_env().with_url(url).with_retry(retry).build().map(boxed),
        _ => {
            return Err(error!(InvalidArgument, "a store is a folder, or starts with s3://, gs:// or az://"));
        }
    };
    let bucket = bucket.map_err(|cause| error!(InvalidArgument, "cannot use the store: {cause}"))?;
    Ok(Arc::new(PrefixStore::new(bucket, checked(place.split_once('/').map_or("", |(_, prefix)| prefix))?)))
}

#[cfg(not(feature = "cloud"))]
fn open_bucket(_: &str, scheme: &str, _: &str) -> Result<Arc<dyn ObjectStore>> {
    Err(error!(
        InvalidArgument,
        "a store at {scheme}:// needs a crossrep that was built with the feature `cloud`"
    ))
}
