//! A bare tonic server, which answers a unary call with nothing, and each piece of a stream with itself.

use std::pin::Pin;
use std::process::Command;

use tokio_stream::{Stream, StreamExt};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::proto::rank_service_server::{RankService, RankServiceServer};
use crate::proto::*;
use crate::{CONNECTION_WINDOW_BYTES, Crowd, FRAME_BYTES_MAX, Result, STREAM_WINDOW_BYTES};

type Answer<T> = std::result::Result<Response<T>, Status>;

pub(crate) fn start() -> Result<Crowd> {
    let program = std::env::current_exe()?;
    Crowd::start(1, |_| {
        let mut command = Command::new(&program);
        command.arg("--as-echo");
        command
    })
}

#[tokio::main]
pub(crate) async fn serve() -> Result<()> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    println!("listening on http://{}", incoming.local_addr()?);
    let server = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES_MAX);
    Ok(server.serve_with_incoming(RankServiceServer::new(Echo), incoming).await?)
}

struct Echo;

#[tonic::async_trait]
impl RankService for Echo {
    type SessionStream = Pin<Box<dyn Stream<Item = std::result::Result<SessionResponse, Status>> + Send>>;

    async fn session(&self, request: Request<Streaming<SessionRequest>>) -> Answer<Self::SessionStream> {
        let echo = |SessionRequest { data, more, .. }| SessionResponse { kind: None, data, more };
        Ok(Response::new(Box::pin(request.into_inner().map(move |piece| piece.map(echo)))))
    }

    async fn make_call(&self, _: Request<MakeCallRequest>) -> Answer<MakeCallResponse> {
        Ok(Response::new(Default::default()))
    }

    async fn join_group(&self, _: Request<JoinGroupRequest>) -> Answer<JoinGroupResponse> {
        Ok(Response::new(Default::default()))
    }

    async fn leave_group(&self, _: Request<LeaveGroupRequest>) -> Answer<LeaveGroupResponse> {
        Ok(Response::new(Default::default()))
    }
}
