//! A value that follows the files it was read from.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Error, Quoted, Result, error, listed, require};

const FILE_BYTES_MAX: u64 = 4 << 20;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Parse<T> = Box<dyn Fn(&[String]) -> Result<T> + Send + Sync>;

/// It compares contents, since Kubernetes replaces a mounted file by moving a link, and times can go backwards.
pub(super) struct Watched<T> {
    paths: Vec<PathBuf>,
    parse: Parse<T>,
    latest: Mutex<Latest<T>>,
}

struct Latest<T> {
    value: Arc<T>,
    /// What the last look found, which may not be what `value` came from.
    texts: Result<Vec<String>>,
    /// None if there is nothing to look at again, as with a pipe.
    checked: Option<Instant>,
}

impl<T> Watched<T> {
    /// `parse` gets the files' texts, in order.
    pub(super) fn new(
        paths: Vec<PathBuf>,
        parse: impl Fn(&[String]) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let texts = read_all(&paths)?;
        let checked = paths.iter().all(|path| path.is_file()).then(Instant::now);
        let latest = Latest { value: Arc::new(parse(&texts)?), texts: Ok(texts), checked };
        Ok(Self { paths, parse: Box::new(parse), latest: Mutex::new(latest) })
    }

    /// Files that are unusable, as they may be halfway through their replacement, leave the value as it was.
    pub(super) fn current(&self) -> Arc<T> {
        let mut latest = self.latest.lock();
        if latest.checked.is_some_and(|checked| checked.elapsed() >= CHECK_INTERVAL) {
            latest.checked = Some(Instant::now());
            let texts = read_all(&self.paths);
            if texts != latest.texts {
                match texts.as_ref().map_err(Error::clone).and_then(|texts| (self.parse)(texts)) {
                    Ok(value) => {
                        tracing::info!("reloaded {}", listed(self.paths.iter().map(|path| shown(path))));
                        latest.value = Arc::new(value);
                    }
                    Err(error) => tracing::warn!("{error}; what was read before stays in use"),
                }
                latest.texts = texts;
            }
        }
        Arc::clone(&latest.value)
    }
}

pub(super) fn shown(path: &Path) -> String {
    Quoted(&path.to_string_lossy()).to_string()
}

fn read_all(paths: &[PathBuf]) -> Result<Vec<String>> {
    paths.iter().map(|path| read(path)).collect()
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|cause| error!(Io, "cannot read {}: {cause}", shown(path)))?;
    require!(bytes.len() as u64 <= FILE_BYTES_MAX, "{} is larger than 4 MiB", shown(path));
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
