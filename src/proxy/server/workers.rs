//! The threads that serve requests. The first also accepts connections, and gives each to the least loaded.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::connection;
use crate::net::{BoundPort, Incoming, Listener, Stage, spawn_runtime};
use crate::proxy::bounds::ConnectionPermit;
use crate::proxy::worker::Worker;
use crate::proxy::{Proxy, burst};

const DRAIN_CHECK_EVERY: Duration = Duration::from_millis(10);

struct Mailbox {
    sender: UnboundedSender<(Incoming, ConnectionPermit)>,
    /// The worker's connections.
    load: Arc<AtomicUsize>,
}

struct Inbox {
    receiver: UnboundedReceiver<(Incoming, ConnectionPermit)>,
    load: Arc<AtomicUsize>,
}

/// They end once the process has stopped accepting, and their connections have closed or run out of time.
#[derive(Default)]
pub struct Workers(Vec<JoinHandle<()>>);

impl Workers {
    pub fn start(
        proxy: &Arc<Proxy>,
        port: BoundPort,
        count: usize,
        stages: &watch::Receiver<Stage>,
    ) -> io::Result<Self> {
        let channels = (0..count).map(|_| {
            let (sender, receiver) = unbounded_channel();
            let load = Arc::<AtomicUsize>::default();
            (Mailbox { sender, load: load.clone() }, Inbox { receiver, load })
        });
        let (mailboxes, inboxes): (Vec<_>, Vec<_>) = channels.unzip();
        let mut accepting = Some((port, mailboxes));
        let threads = inboxes.into_iter().enumerate().map(|(index, inbox)| {
            let proxy = proxy.clone();
            let accepting = accepting.take();
            let stages = stages.clone();
            spawn_runtime(&format!("proxy-{index}"), move || {
                let worker = Rc::new(Worker::new(proxy));
                if let Some((port, mailboxes)) = accepting {
                    let is_last = |stage| matches!(stage, Stage::Replaced | Stage::ShuttingDown { .. });
                    let accepting = accept(worker.clone(), port.listen()?, mailboxes);
                    spawn_local(Stage::accept_until(stages.clone(), is_last, accepting));
                }
                Ok(run(worker, inbox, stages))
            })
        });
        threads.collect::<io::Result<_>>().map(Self)
    }

    pub fn have_ended(&self) -> bool {
        self.0.iter().all(JoinHandle::is_finished)
    }
}

async fn run(worker: Rc<Worker>, Inbox { mut receiver, load }: Inbox, stages: watch::Receiver<Stage>) {
    spawn_local(worker.clone().upkeep());
    spawn_local(burst::send_bursts());
    let served = async {
        // It closes when the accepting has ended.
        while let Some((incoming, permit)) = receiver.recv().await {
            spawn_local(connection::serve(worker.clone(), incoming, permit));
        }
        while load.load(Relaxed) > 0 {
            sleep(DRAIN_CHECK_EVERY).await;
        }
    };
    tokio::select! {
        biased;
        () = served => {}
        () = worker.drain.follow(stages) => if load.load(Relaxed) > 0 {
            tracing::warn!(connections = load.load(Relaxed), "shutdown.timeout has passed; closing what is still open");
        }
    }
}

async fn accept(worker: Rc<Worker>, listener: Listener, mailboxes: Vec<Mailbox>) {
    loop {
        let incoming = listener.accept().await;
        let least_loaded = mailboxes.iter().enumerate().min_by_key(|(_, mailbox)| mailbox.load.load(Relaxed));
        let Some((index, mailbox)) = least_loaded else { return };
        match worker.proxy.connections.admit(worker.snapshot().config(), &incoming, &mailbox.load) {
            Some(permit) if index == 0 => _ = spawn_local(connection::serve(worker.clone(), incoming, permit)),
            Some(permit) => _ = mailbox.sender.send((incoming, permit)),
            None => {}
        }
    }
}
