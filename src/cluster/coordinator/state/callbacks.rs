//! Holds the values of a run's callbacks between its workers and its client. Each worker has at most one batch here.

use super::{Effect, PoolState};
use crate::cluster::model::id::{RunId, WorkerId};
use crate::security::Caller;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::attach_response::Kind as Command;
use crate::wire::proto::v1;

impl PoolState {
    pub(super) fn handle_callbacks(
        &mut self,
        worker: WorkerId,
        run: RunId,
        batch: v1::ReadCallbacksResponse,
    ) {
        let Some(run) = self.runs.active.get_mut(&run).filter(|run| run.parts.contains_key(&worker)) else {
            return;
        };
        run.callbacks.retain(|(sender, _)| *sender != worker);
        run.callbacks.push_back((worker, batch));
        self.effects.push_back(Effect::CallbacksCame);
    }

    /// Drops the batch with the request's token, passes on the answers to it, and returns the oldest that is left.
    pub(crate) fn read_callbacks(
        &mut self,
        caller: Caller,
        request: &v1::ReadCallbacksRequest,
    ) -> Option<v1::ReadCallbacksResponse> {
        // An earlier try of the request may still be going on beside the latest.
        let mut runs = self.runs.active.values_mut().filter(|run| {
            run.submission.reads_callbacks
                && run.owner() == caller.owner
                && run.submission.request_id == request.request_id
        });
        runs.find_map(|run| {
            if let Some((worker, _)) = run.callbacks.pop_front_if(|(_, batch)| batch.token == request.token)
                && self.workers.contains_key(&worker)
            {
                let command = Command::CallbacksRead(pool::CallbacksRead {
                    run: run.submission.id.to_string(),
                    answers: request.answers.clone(),
                });
                self.effects.push_back(Effect::Send { worker, command });
            }
            run.callbacks.front().map(|(_, batch)| batch.clone())
        })
    }
}
