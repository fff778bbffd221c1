//! A thread with a runtime of its own.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, LocalOptions};

/// Calls `prepare` inside the new runtime, reports whether that worked, and runs its future to the end. Tasks there
/// need not be `Send`.
pub fn spawn_runtime<F: Future<Output = ()>>(
    name: &str,
    prepare: impl FnOnce() -> io::Result<F> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (report, started) = mpsc::channel();
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        let prepared =
            Builder::new_current_thread().enable_all().build_local(LocalOptions::default()).and_then(|runtime| {
                let work = runtime.block_on(async { prepare() })?;
                Ok((runtime, work))
            });
        match prepared {
            Ok((runtime, work)) => {
                let _ = report.send(Ok(()));
                runtime.block_on(work);
                // A name look-up that hangs must not hold up the exit.
                runtime.shutdown_background();
            }
            Err(error) => _ = report.send(Err(error)),
        }
    })?;
    started.recv().map_err(io::Error::other)?.map(|()| thread)
}
