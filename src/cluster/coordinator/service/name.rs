//! `NameService`, which publishes, reads, lists and deletes versions.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use prost::Message;
use tonic::{Request, Response};

use super::{ResponseStream, RpcResult, Services, page, stopping};
use crate::cluster::coordinator::names::{Contents, Name, Publication};
use crate::cluster::coordinator::request;
use crate::cluster::model::buffer::ReplicationPolicy;
use crate::cluster::server::call::caller_of;
use crate::cluster::services::name_service_server::NameService;
use crate::error::{Quoted, error};
use crate::wire::proto::v1;

/// How often a read answers. That is sooner than proxies give up on a silent call.
const ANSWER_INTERVAL: Duration = Duration::from_secs(10);
/// A page of versions ends at this size, so that a stock client can read it.
const PAGE_BYTES_MAX: usize = 2 << 20;

#[tonic::async_trait]
impl NameService for Services {
    async fn publish(&self, request: Request<v1::PublishRequest>) -> RpcResult<v1::PublishResponse> {
        let owner = caller_of(&request).owner;
        let v1::PublishRequest { publication, tensors, checkpoint, request_id } = request.into_inner();
        let publication = Publication::new(owner, publication.unwrap_or_default(), request_id)?;
        let contents = match (tensors.is_empty(), checkpoint.is_empty()) {
            (_, true) => Contents::Tensors(tensors),
            (true, false) => Contents::Checkpoint(checkpoint),
            (false, false) => return Err(error!(InvalidArgument, "set either tensors or checkpoint").into()),
        };
        let version = self
            .catalog
            .publish(publication, contents)
            .await
            .map_err(|refusal| self.catalog.make_room(refusal))?;
        Ok(Response::new(v1::PublishResponse { version: Some(version.summary()) }))
    }

    async fn get_version(
        &self,
        request: Request<v1::GetVersionRequest>,
    ) -> RpcResult<v1::GetVersionResponse> {
        let name = Name::new(caller_of(&request).owner, &request.get_ref().name)?;
        let version = self.catalog.find(&name, request.get_ref().version).await?;
        Ok(Response::new(v1::GetVersionResponse { version: Some(version.describe()) }))
    }

    type ReadVersionStream = ResponseStream<v1::ReadVersionResponse>;

    async fn read_version(
        &self,
        request: Request<v1::ReadVersionRequest>,
    ) -> RpcResult<Self::ReadVersionStream> {
        let owner = caller_of(&request).owner;
        let v1::ReadVersionRequest { name, version, subscribe, after } = request.into_inner();
        if subscribe && version != 0 || !subscribe && !after.is_empty() {
            return Err(
                error!(InvalidArgument, "subscribe takes no version, and after needs subscribe").into()
            );
        }
        let (name, after) =
            (Name::new(owner, &name)?, (!after.is_empty()).then(|| after.parse()).transpose()?);
        let catalog = Arc::clone(&self.catalog);
        let read = async move {
            if subscribe {
                catalog.read_next(&name, after).await
            } else {
                catalog.read(catalog.find(&name, version).await?).await
            }
        };
        // The stream that follows the version's message owns the read, which so lasts as long as the call.
        let found = stream::once(read).flat_map(|outcome| match outcome {
            Ok((version, reading)) => {
                let holding = stream::pending().map(move |never| {
                    let _held_by_the_call = &reading;
                    never
                });
                stream::iter([Ok(v1::ReadVersionResponse { version: Some(version) })]).chain(holding).boxed()
            }
            Err(error) => stream::iter([Err(error.into())]).boxed(),
        });
        let stopped = self.driver.stopped.clone();
        let beats = stream::unfold(stopped, async |stopped| {
            let beat = stopped.run_until_cancelled(tokio::time::sleep(ANSWER_INTERVAL)).await;
            Some((
                beat.map(|()| v1::ReadVersionResponse::default()).ok_or_else(|| stopping().into()),
                stopped,
            ))
        });
        Ok(Response::new(Box::pin(stream::select(found, beats))))
    }

    async fn copy_version(
        &self,
        request: Request<v1::CopyVersionRequest>,
    ) -> RpcResult<v1::CopyVersionResponse> {
        let owner = caller_of(&request).owner;
        let v1::CopyVersionRequest { name, version, ttl, copies, selector } = request.into_inner();
        let (replication, ttl) = (ReplicationPolicy::new(copies, selector)?, request::ttl("ttl", ttl)?);
        let version = self.catalog.find(&Name::new(owner, &name)?, version).await?;
        let copied = self.catalog.copy(&version, &replication, ttl).await?;
        Ok(Response::new(v1::CopyVersionResponse { version: Some(copied) }))
    }

    async fn list_versions(
        &self,
        request: Request<v1::ListVersionsRequest>,
    ) -> RpcResult<v1::ListVersionsResponse> {
        let (caller, v1::ListVersionsRequest { name, page_size, page_token }) =
            (caller_of(&request), request.into_inner());
        // A token is the number of a page's first version, or else its owner and its name.
        let (first, size) = page(if name.is_empty() { "" } else { &page_token }, page_size)?;
        let found = if name.is_empty() {
            let first = match page_token.split_once(':') {
                None if page_token.is_empty() => None,
                Some((owner, name)) if owner == caller.owner.name() || caller.is_operator => {
                    Some(Name::new(owner.parse()?, name)?)
                }
                _ => {
                    return Err(error!(InvalidArgument, "{} is not a page token", Quoted(&page_token)).into());
                }
            };
            self.catalog.latest_versions(caller, first, size + 1).await?
        } else {
            self.catalog.versions(&Name::new(caller.owner, &name)?, first.unwrap_or(0), size + 1).await?
        };
        let (mut answer, mut bytes) = (v1::ListVersionsResponse::default(), 0);
        for version in found.iter().map(|version| version.summary()) {
            bytes += version.encoded_len();
            if answer.versions.len() == size || bytes > PAGE_BYTES_MAX {
                answer.next_page_token = if name.is_empty() {
                    format!("{}:{}", version.owner, version.name)
                } else {
                    version.number.to_string()
                };
                break;
            }
            answer.versions.push(version);
        }
        Ok(Response::new(answer))
    }

    async fn delete_versions(
        &self,
        request: Request<v1::DeleteVersionsRequest>,
    ) -> RpcResult<v1::DeleteVersionsResponse> {
        let name = Name::new(caller_of(&request).owner, &request.get_ref().name)?;
        let (catalog, number) = (Arc::clone(&self.catalog), request.get_ref().version);
        // As a task it goes on if the call is cancelled, so that the store and the catalog never differ.
        tokio::spawn(async move { catalog.delete(&name, number).await }).await.map_err(|_| stopping())??;
        Ok(Response::new(v1::DeleteVersionsResponse {}))
    }
}
