//! Publishing tensors under a name, and getting them back.

mod fetching;
mod version;

use std::sync::Arc;

pub use self::fetching::Subscription;
pub use self::version::{NamedTensor, Publication, Version};
use super::argument::{self, Argument, Location, Operand, RunOperand};
use super::call::ClientCall;
use super::execution::{RequestId, may_be_from_lost_buffer};
use super::transfer::UploadId;
use super::value::{Shards, Value};
use super::{Buffer, Client};
use crate::cluster::services::name_service_client::NameServiceClient;
use crate::error::{Error, Quoted, Result, error};
use crate::wire::GrpcChannel;
use crate::wire::proto::v1;
use crate::wire::proto::v1::publish_request::Source;
use crate::wire::proto::v1::publish_request::source::Kind;
use crate::wire::tuning::MESSAGE_BYTES_MAX;

/// # Names
///
/// A name holds numbered versions, each a set of tensors. Where a version is asked for, `None` stands for the latest.
///
/// ```
/// use crossrep::Tensor;
/// use crossrep::client::{Client, Cluster, Publication};
///
/// let client = Client::connect(Cluster::local())?;
/// let weights = Tensor::new(&[2], &[1.0f32, 2.0])?;
/// let version = client.publish(&Publication::new("policy").label("step", "100"), [("w", weights.clone().into())])?;
/// assert_eq!((version.number, version.is_durable), (1, false));
///
/// let (latest, values) = client.fetch("policy", None)?;
/// assert_eq!((latest.tensors[0].name(), &values[0]), ("w", &weights.into()));
/// # Ok::<(), crossrep::Error>(())
/// ```
impl Client {
    /// Makes the name's next version, from tensors in this process or from buffers. With a store, it returns once that is
    /// durable.
    pub fn publish(
        &self,
        publication: &Publication,
        tensors: impl IntoIterator<Item = (impl Into<String>, Argument)>,
    ) -> Result<Version> {
        let (names, arguments): (Vec<String>, _) =
            tensors.into_iter().map(|(name, it)| (name.into(), it)).unzip();
        let (operands, _handles) = argument::detach(arguments);
        let request = publication.request();
        self.call("publish", |call| async move {
            call.retry_while_crowded("the version", || call.publish_once(request.clone(), &names, &operands))
                .await
        })
    }

    /// Makes the name's next version from a safetensors checkpoint. Its path starts in the owner's folder of the store.
    pub fn publish_checkpoint(&self, publication: &Publication, path: &str) -> Result<Version> {
        let request = v1::PublishRequest { checkpoint: path.to_owned(), ..publication.request() };
        if path.is_empty() {
            return Err(error!(InvalidArgument, "the checkpoint's path is empty"));
        }
        self.call("publish", |call| async move {
            call.retry_while_crowded("the version", || call.send_publication(&request)).await
        })
    }

    /// Describes a version. Its tensors can be the arguments of runs.
    pub fn version(&self, name: &str, number: Option<u64>) -> Result<Version> {
        let request =
            v1::GetVersionRequest { name: name.to_owned(), version: version::number_field(number)? };
        self.call_at_once("version", |call| async move {
            let get = async || Ok(call.names().get_version(request.clone()).await?.into_inner().version);
            Version::decode(call.retry_while_unavailable(get).await?.unwrap_or_default())
        })
    }

    /// Like [`fetch`](Self::fetch), but it gives buffers of this client's own, and moves nothing to this process.
    pub fn fetch_resident(&self, name: &str, number: Option<u64>) -> Result<(Version, Vec<Buffer>)> {
        let request = v1::CopyVersionRequest {
            name: name.to_owned(),
            version: version::number_field(number)?,
            ttl: None,
            copies: self.options.copies,
            selector: self.options.selector.clone(),
        };
        let (version, leases) = self.call("fetch", |call| async move {
            let copy = async || Ok(call.names().copy_version(request.clone()).await?.into_inner().version);
            let message = call.retry_while_crowded("the buffers", copy).await?.unwrap_or_default();
            let ids =
                message.tensors.iter().map(|it| it.buffer.as_ref().map_or("", |buffer| &buffer.id).parse());
            let (ids, version) = (ids.collect::<Result<Vec<_>>>()?, Version::decode(message)?);
            let lease =
                |(id, tensor): (_, &NamedTensor)| call.connection.leases.buffer(id, tensor.layout.clone());
            let leases = Vec::from_iter(ids.into_iter().zip(&version.tensors).map(lease));
            Ok((version, leases))
        })?;
        Ok((version, leases.into_iter().map(|lease| self.buffer(lease)).collect()))
    }

    /// The latest version of every name, without their tensors and trees.
    pub fn names(&self) -> Result<Vec<Version>> {
        self.list(String::new())
    }

    /// The versions that a name keeps, oldest first, without their tensors and trees.
    pub fn versions(&self, name: &str) -> Result<Vec<Version>> {
        if name.is_empty() {
            Err(error!(InvalidArgument, "the name is empty"))
        } else {
            self.list(name.to_owned())
        }
    }

    fn list(&self, name: String) -> Result<Vec<Version>> {
        self.call_at_once("list", |call| async move {
            let (mut request, mut versions) =
                (v1::ListVersionsRequest { name, page_size: 1000, ..Default::default() }, Vec::new());
            loop {
                let list = async || Ok(call.names().list_versions(request.clone()).await?.into_inner());
                let page = call.retry_while_unavailable(list).await?;
                versions.extend(page.versions.into_iter().map(Version::decode));
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    return versions.into_iter().collect();
                }
            }
        })
    }

    /// Deletes one version, or with `None` the name and all its versions.
    pub fn delete(&self, name: &str, number: Option<u64>) -> Result<()> {
        let request =
            v1::DeleteVersionsRequest { name: name.to_owned(), version: version::number_field(number)? };
        self.call_at_once("delete", |call| async move {
            call.retry_while_unavailable(async || Ok(call.names().delete_versions(request.clone()).await?))
                .await
                .map(drop)
        })
    }
}

impl Publication {
    fn request(&self) -> v1::PublishRequest {
        let request_id = RequestId::random().to_string();
        v1::PublishRequest { publication: Some(self.message.clone()), request_id, ..Default::default() }
    }
}

impl ClientCall {
    /// It accepts large answers, because a version may have many tensors.
    fn names(&self) -> NameServiceClient<GrpcChannel> {
        NameServiceClient::new(self.connection.coordinator.clone())
            .max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    /// Uploads the large tensors, and makes one request to publish.
    async fn publish_once(
        &self,
        mut request: v1::PublishRequest,
        names: &[String],
        operands: &[RunOperand],
    ) -> Result<Version> {
        let (mut room, mut large, mut places) = (self.inline_room(), Vec::new(), Vec::new());
        for (name, operand) in names.iter().zip(operands) {
            let in_tensor = |error: Error| error.context(format_args!("tensor {}", Quoted(name)));
            let kind = match operand {
                Operand::Given(Location::Local(value @ Value::Replicated(tensor)))
                    if value.byte_count() <= room =>
                {
                    room -= value.byte_count();
                    Some(Kind::Tensor(tensor.into()))
                }
                Operand::Given(Location::Local(value)) => {
                    places.push(request.tensors.len());
                    large.push(Shards::of(value).map_err(in_tensor)?);
                    None
                }
                Operand::Given(Location::Resident(lease)) => Some(Kind::Buffer(lease.id.to_string())),
                Operand::Named(_) => {
                    return Err(in_tensor(error!(
                        InvalidArgument,
                        "it is of another version; take that as buffers first"
                    )));
                }
            };
            request.tensors.push(Source { name: name.clone(), kind });
        }
        let temporary = self.upload(&large, None, Some(UploadId::random())).await?;
        for (place, lease) in places.into_iter().zip(&temporary) {
            request.tensors[place].kind = Some(Kind::Buffer(lease.id.to_string()));
        }
        let outcome = self.send_publication(&request).await;
        if let Err(error) = &outcome
            && may_be_from_lost_buffer(error)
        {
            for lease in temporary.iter().map(Arc::as_ref) {
                // This call still has the tensors, and can upload them again.
                if self.has_lost(lease).await {
                    return Err(error!(Unavailable, "{error}"));
                }
            }
        }
        outcome
    }

    async fn send_publication(&self, request: &v1::PublishRequest) -> Result<Version> {
        let answer =
            self.repeat_while_cut_short(async || self.names().publish(request.clone()).await).await?;
        Version::decode(answer.into_inner().version.unwrap_or_default())
    }
}
