//! `crossrep put`, `get`, `ls` and `rm`, which publish, fetch, list and delete versions.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::SystemTime;

use bytesize::ByteSize;
use serde_json::ser::PrettyFormatter;

use super::flags::label;
use super::output::{PAGE_SIZE, answer, owned_name, write_json, write_table, write_value};
use super::security::CoordinatorArgs;
use crate::cluster::client::{Argument, Publication, Version, files, tensor_file};
use crate::cluster::services::name_service_client::NameServiceClient;
use crate::error::{Error, Quoted, Result, error, require};
use crate::security::Owner;
use crate::tensor::Shape;
use crate::wire::proto::v1;
use crate::wire::tuning::MESSAGE_BYTES_MAX;

/// `NAME` or `NAME:NUMBER`. It may start with the `@` that marks a name where a file could stand.
#[derive(Clone)]
pub(super) struct VersionName {
    pub name: String,
    pub number: Option<u64>,
}

impl FromStr for VersionName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.strip_prefix('@').unwrap_or(text);
        let (name, number) = text.split_once(':').map_or((text, None), |(name, number)| (name, Some(number)));
        let malformed = |_| error!(InvalidArgument, "a colon must be followed by a version's number");
        require!(!name.is_empty(), "the name is empty");
        Ok(Self { name: name.to_owned(), number: number.map(str::parse).transpose().map_err(malformed)? })
    }
}

/// The flags that say how to publish.
#[derive(clap::Args)]
pub(super) struct PublicationArgs {
    /// A label for the version. It may be given several times
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Publish only if this is the name's latest version, or with 0 if it has none
    #[arg(long, value_name = "NUMBER")]
    if_latest: Option<u64>,
    /// How many versions the name keeps [default: as before, or 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    keep: Option<u32>,
    /// How many workers hold the version [default: as before, or 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    copies: Option<u32>,
}

impl PublicationArgs {
    pub(super) fn are_given(&self) -> bool {
        !self.label.is_empty() || self.if_latest.is_some() || self.keep.or(self.copies).is_some()
    }

    pub(super) fn publication(&self, name: &VersionName) -> Result<Publication> {
        require!(name.number.is_none(), "a new version gets the next number, so give only its name");
        let settings =
            Publication::new(&name.name).keep(self.keep.unwrap_or(0)).copies(self.copies.unwrap_or(0));
        let labelled = self.label.iter().fold(settings, |it, (key, value)| it.label(key, value));
        Ok(self.if_latest.into_iter().fold(labelled, Publication::if_latest))
    }
}

/// Says what has been published, and whether it will last.
pub(super) fn announce(version: &Version) -> Result<()> {
    let place = if version.is_durable {
        "in the store"
    } else {
        "only in memory, since the coordinator has no store"
    };
    super::print(|output| {
        writeln!(output, "Published version {} of {}, {place}.", version.number, Quoted(&version.name))
    })
}

#[derive(clap::Args)]
pub(super) struct PutArgs {
    /// The name to publish under
    name: VersionName,
    /// A .safetensors, .npz or .npy file
    #[arg(required_unless_present = "from_store", conflicts_with = "from_store")]
    file: Option<PathBuf>,
    /// Take a safetensors file, an index of several or their folder from this path in the owner's folder of the store
    #[arg(long, value_name = "PATH")]
    from_store: Option<String>,
    #[command(flatten)]
    settings: PublicationArgs,
    #[command(flatten)]
    coordinator: CoordinatorArgs,
}

pub(super) fn put(PutArgs { name, file, from_store, settings, coordinator }: PutArgs) -> Result<()> {
    let publication = settings.publication(&name)?;
    let Some(path) = file else {
        return announce(
            &coordinator.client()?.publish_checkpoint(&publication, &from_store.unwrap_or_default())?,
        );
    };
    let entries = match tensor_file::read_unnamed(&path) {
        Some(tensor) => {
            vec![(path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), Some(tensor?))]
        }
        None => tensor_file::read(&path, &|_| true)?,
    };
    let tensors = entries.into_iter().filter_map(|(name, tensor)| Some((name, Argument::from(tensor?))));
    announce(&coordinator.client()?.publish(&publication, tensors)?)
}

#[derive(clap::Args)]
pub(super) struct GetArgs {
    /// The name, for its latest version, or NAME:NUMBER
    name: VersionName,
    /// A .safetensors or .npz file to write [default: print the tensors]
    file: Option<PathBuf>,
    #[command(flatten)]
    coordinator: CoordinatorArgs,
}

pub(super) fn get(GetArgs { name, file, coordinator }: GetArgs) -> Result<()> {
    file.iter().try_for_each(|path| tensor_file::check_output(path, &[]))?;
    let (version, values) = coordinator.client()?.fetch(&name.name, name.number)?;
    let mut named = version.tensors.iter().map(|tensor| tensor.name().to_owned()).zip(&values);
    match file {
        Some(path) => files::write(&path, named),
        None => super::print(|output| {
            named.try_for_each(|(name, value)| {
                write_value(output, &name, value, |device| format!("device {device}"))
            })
        }),
    }
}

#[derive(clap::Args)]
pub(super) struct ListArgs {
    /// A name, to list its versions, or NAME:NUMBER, to list that version's tensors [default: every name's latest version]
    name: Option<VersionName>,
    /// Print crossrep.v1.ListVersionsResponse as JSON
    #[arg(long)]
    json: bool,
    /// Act as this owner. Only the operator may
    #[arg(long, value_name = "NAME")]
    owner: Option<Owner>,
    #[command(flatten)]
    coordinator: CoordinatorArgs,
}

pub(super) fn list(ListArgs { name, json, owner, coordinator }: ListArgs) -> Result<()> {
    let server = coordinator.address()?.naming_owner(owner);
    let (name, number) = name.map_or((String::new(), None), |it| (it.name, it.number));
    let versions = super::block_on(async {
        let mut client =
            NameServiceClient::new(server.connect().await?).max_decoding_message_size(MESSAGE_BYTES_MAX);
        if let Some(version) = number {
            return Ok(Vec::from_iter(
                answer(&server, client.get_version(v1::GetVersionRequest { name, version })).await?.version,
            ));
        }
        let (mut request, mut versions) =
            (v1::ListVersionsRequest { name, page_size: PAGE_SIZE, ..Default::default() }, Vec::new());
        loop {
            let page = answer(&server, client.list_versions(request.clone())).await?;
            versions.extend(page.versions);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return Ok(versions);
            }
        }
    })?;
    let list = v1::ListVersionsResponse { versions, ..Default::default() };
    super::print(|output| {
        if json {
            return write_json(output, &list, PrettyFormatter::new());
        }
        let headings = ["NAME", "VERSION", "TENSORS", "SIZE", "PUBLISHED", "KEPT IN", "LABELS"];
        write_table(output, "names", headings, list.versions.iter().map(version_row))?;
        let Some(only) = list.versions.first().filter(|_| number.is_some()) else { return Ok(()) };
        writeln!(output)?;
        write_table(output, "tensors", ["TENSOR", "SHAPE", "SHARDS"], only.tensors.iter().map(tensor_row))
    })
}

fn version_row(version: &v1::Version) -> [String; 7] {
    let created = version.created.and_then(|time| SystemTime::try_from(time).ok());
    let labels =
        BTreeMap::from_iter(&version.labels).into_iter().map(|(key, value)| format!("{key}={value}"));
    [
        owned_name(&version.owner, &version.name),
        version.number.to_string(),
        version.tensor_count.to_string(),
        ByteSize(version.bytes).to_string(),
        created.map(|time| humantime::format_rfc3339_seconds(time).to_string()).unwrap_or_default(),
        if version.is_durable { "store" } else { "memory only" }.to_owned(),
        Vec::from_iter(labels).join(","),
    ]
}

fn tensor_row(entry: &v1::version::Entry) -> [String; 3] {
    let shape = entry.buffer.as_ref().and_then(|buffer| Shape::try_from(buffer.whole_shape.as_ref()?).ok());
    [
        entry.name.clone(),
        shape.map(|shape| shape.to_string()).unwrap_or_default(),
        entry.hashes.len().to_string(),
    ]
}

#[derive(clap::Args)]
pub(super) struct RemoveArgs {
    /// A name, with all its versions, or NAME:NUMBER for one of them
    #[arg(required = true, value_name = "NAME")]
    names: Vec<VersionName>,
    /// Act as this owner. Only the operator may
    #[arg(long, value_name = "NAME")]
    owner: Option<Owner>,
    #[command(flatten)]
    coordinator: CoordinatorArgs,
}

pub(super) fn remove(RemoveArgs { names, owner, coordinator }: RemoveArgs) -> Result<()> {
    let client = coordinator.client_for(owner)?;
    // Every name is checked first, so that a mistake in one deletes nothing.
    names.iter().try_for_each(|it| client.version(&it.name, it.number).map(drop))?;
    names.iter().try_for_each(|it| client.delete(&it.name, it.number))
}
