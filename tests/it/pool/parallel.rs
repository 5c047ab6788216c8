//! Parallel transfers, as a stock client makes them: several calls that have one `transfer_id`.

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::*;

/// An offset, and the bytes that belong there.
type Piece<'a> = (u64, &'a [u8]);

/// One call of a parallel upload to shard 0. Its stream ends when `pieces` is dropped.
struct UploadCall {
    pieces: mpsc::UnboundedSender<proto::UploadShardRequest>,
    answer: JoinHandle<Result<(), Status>>,
}

impl UploadCall {
    /// Starts the call, and sends its first pieces.
    fn start(client: &TransferServiceClient<Channel>, buffer: &str, id: &str, first: &[Piece<'_>]) -> Self {
        let (pieces, messages) = mpsc::unbounded_channel();
        for &(offset, data) in first {
            let (buffer, transfer_id, data) =
                (buffer.to_owned(), id.to_owned(), Bytes::copy_from_slice(data));
            pieces
                .send(proto::UploadShardRequest {
                    buffer,
                    shard: 0,
                    transfer_id,
                    offset,
                    data,
                    is_partial: false,
                })
                .unwrap();
        }
        let mut client = client.clone();
        let call = async move { client.upload_shard(UnboundedReceiverStream::new(messages)).await.map(drop) };
        Self { pieces, answer: tokio::spawn(call) }
    }

    async fn end(self) -> Result<(), Status> {
        drop(self.pieces);
        self.answer.await.unwrap()
    }
}

async fn wait_for_refusal(client: &TransferServiceClient<Channel>, buffer: &str, ending: &str) {
    eventually(ending, async || {
        download(client.clone(), buffer, 0).await.unwrap_err().message().ends_with(ending).then_some(())
    })
    .await;
}

const BYTES: &[u8; 16] = b"0123456789abcdef";

#[tokio::test]
async fn calls_on_both_routes_fill_one_shard_in_any_order() {
    let cluster = Cluster::start(2, &[]);
    let request = proto::CreateBufferRequest { copies: 2, ..from_text(&u64_shape(2)) };
    let buffer = ok(cluster.buffers().create_buffer(request).await).buffer.unwrap();
    assert!(buffer.shards[0].holders[0].supports_parallel_transfers);
    let (direct, relay, id) = (holder(&buffer, 0).await, cluster.transfers(), &buffer.id);

    let early = UploadCall::start(&relay, id, "one", &[(11, &BYTES[11..]), (0, &BYTES[..3])]);
    let early = tokio::spawn(early.end());
    wait_for_refusal(&direct, id, "is still being uploaded").await;
    assert!(!early.is_finished(), "a call waits for the whole shard");
    UploadCall::start(&direct, id, "one", &[(2, &BYTES[2..11])]).end().await.unwrap();
    early.await.unwrap().unwrap();

    assert_eq!(cluster.describe_buffer(id).await.unwrap().shards[0].holders.len(), 2);
    assert_eq!(download(relay, id, 0).await.unwrap(), BYTES);
    let late = UploadCall::start(&direct, id, "one", &[(0, BYTES)]);
    refused(late.end().await, Code::FailedPrecondition, "already filled");
}

#[tokio::test]
async fn an_upload_that_all_calls_have_left_leaves_no_byte_behind() {
    let cluster = Cluster::start(1, &[]);
    for is_direct in [true, false] {
        let buffer = cluster.empty_buffer(0, 2).await;
        let client = if is_direct { holder(&buffer, 0).await } else { cluster.transfers() };
        let calls = [0, 8].map(|offset| UploadCall::start(&client, &buffer.id, "one", &[(offset, b"junk")]));
        wait_for_refusal(&client, &buffer.id, "is still being uploaded").await;
        let rival = UploadCall::start(&client, &buffer.id, "two", &[(0, BYTES)]);
        refused(rival.end().await, Code::FailedPrecondition, "another call is uploading");

        // One is cancelled while it waits for the other's bytes, and one in the middle of its stream.
        let [UploadCall { pieces, answer }, sending] = calls;
        drop(pieces);
        answer.abort();
        sending.answer.abort();
        wait_for_refusal(&client, &buffer.id, "has not been uploaded").await;
        UploadCall::start(&client, &buffer.id, "one", &[(0, BYTES)]).end().await.unwrap();
        assert_eq!(download(client, &buffer.id, 0).await.unwrap(), BYTES);
    }
    cluster.wait_for_use(&[(0, 32)]).await;
}

#[tokio::test]
async fn pieces_that_do_not_fit_are_refused() {
    let cluster = Cluster::start(1, &[]);
    let buffer = cluster.empty_buffer(0, 2).await;
    let long_id = "x".repeat(257);
    for client in [holder(&buffer, 0).await, cluster.transfers()] {
        let cases: [(&str, &[Piece<'_>], &str); 5] = [
            ("a", &[(15, b"ab")], "takes 16 bytes, but at least 17 were sent"),
            ("b", &[(u64::MAX, b"ab")], "takes 16 bytes, but at least"),
            ("c", &[(0, b"ab"), (1, b"cd")], "the bytes from 1 to 2 were sent twice, and differ"),
            ("", &[(0, &BYTES[..8]), (8, &BYTES[8..])], "has an offset, but the upload has no transfer_id"),
            (&long_id, &[(0, BYTES)], "transfer_id has 257 bytes"),
        ];
        for (id, pieces, text) in cases {
            refused(
                UploadCall::start(&client, &buffer.id, id, pieces).end().await,
                Code::InvalidArgument,
                text,
            );
        }
        wait_for_refusal(&client, &buffer.id, "has not been uploaded").await;
    }
}

#[tokio::test]
async fn the_calls_of_a_download_share_its_pieces() {
    let cluster = Cluster::start(1, &[]);
    let data = bytes_of(&Vec::from_iter(0..3 << 20));
    let buffer = cluster.empty_buffer(0, data.len() / 8).await;
    let pieces = Vec::from_iter(data.chunks(1 << 20).map(|piece| data.slice_ref(piece)));
    upload(cluster.transfers(), &buffer.id, 0, pieces).await.unwrap();

    for id in ["direct", "relayed"] {
        let call = async || {
            let mut client = if id == "direct" { holder(&buffer, 0).await } else { cluster.transfers() };
            let request = proto::DownloadShardRequest {
                start: 0,
                buffer: buffer.id.clone(),
                shard: 0,
                transfer_id: id.to_owned(),
                ..Default::default()
            };
            ok(client.download_shard(request).await)
        };
        // Nobody reads the first call until the second has ended, so the second must take over.
        let [stalled, quick] = [call().await, call().await];
        let mut shares = Vec::new();
        for mut messages in [quick, stalled, call().await] {
            let mut share = Vec::new();
            while let Some(message) = messages.message().await.unwrap() {
                assert_eq!(message.shape, buffer.shape);
                share.push((message.offset.unwrap() as usize, message.data));
            }
            shares.push(share);
        }
        assert!(!shares[0].is_empty() && !shares[1].is_empty());
        assert!(call().await.message().await.unwrap().is_none(), "a late call gets nothing");
        let (mut pieces, mut end) = (shares.concat(), 0);
        pieces.sort_by_key(|&(offset, _)| offset);
        for (offset, piece) in pieces {
            assert!(offset == end && piece == data[offset..][..piece.len()], "the piece at {offset}");
            end += piece.len();
        }
        assert_eq!(end, data.len());
    }
}
