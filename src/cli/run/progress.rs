//! A progress bar for long transfers. It is drawn on standard error, and only if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::client::progress::{Direction, Progress};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} ({bytes_per_sec}, {eta} left)";

/// Follows the transfers for as long as it is polled. One that ends between two looks is never shown.
pub(super) async fn show(progress: &Progress) -> std::convert::Infallible {
    let mut shown: Option<(Direction, ProgressBar)> = None;
    loop {
        tokio::time::sleep(REDRAW_INTERVAL).await;
        let transferred = *progress.0.lock();
        shown = shown.filter(|(direction, _)| transferred.is_some_and(|it| it.direction == *direction));
        if let Some(it) = transferred.filter(|it| it.total_bytes > 0) {
            let (_, bar) = shown.get_or_insert_with(|| (it.direction, bar(it.direction, it.total_bytes)));
            bar.set_position(it.done_bytes.min(it.total_bytes));
        }
    }
}

fn bar(direction: Direction, total_bytes: u64) -> ProgressBar {
    ProgressBar::new(total_bytes)
        .with_style(ProgressStyle::with_template(TEMPLATE).expect("the template is valid"))
        .with_message(if direction == Direction::Upload { "uploading" } else { "downloading" })
        .with_finish(ProgressFinish::AndClear)
}
