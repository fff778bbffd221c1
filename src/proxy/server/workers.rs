//! The threads that serve requests. The first also accepts connections, and gives each to the least loaded.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::connection;
use crate::net::{Bound, Incoming, Listener, spawn_runtime};
use crate::proxy::bounds::ConnectionPermit;
use crate::proxy::worker::Worker;
use crate::proxy::{Proxy, burst};

const DRAIN_CHECK_EVERY: Duration = Duration::from_millis(10);

enum Message {
    Connection(Incoming, ConnectionPermit),
    Drain(Duration),
}

#[derive(Clone)]
struct Mailbox {
    sender: UnboundedSender<Message>,
    /// The worker's connections.
    load: Arc<AtomicUsize>,
}

pub struct Workers {
    mailboxes: Vec<Mailbox>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn start(proxy: &Arc<Proxy>, port: Bound, count: usize) -> io::Result<Self> {
        let channels = (0..count).map(|_| unbounded_channel());
        let (mailboxes, inboxes): (Vec<_>, Vec<_>) =
            channels.map(|(sender, inbox)| (Mailbox { sender, load: Arc::default() }, inbox)).unzip();
        let mut port = Some(port);
        let threads = inboxes.into_iter().enumerate().map(|(index, inbox)| {
            let proxy = proxy.clone();
            let port = port.take();
            let mailboxes = mailboxes.clone();
            spawn_runtime(&format!("proxy-{index}"), move || {
                let listener = port.map(Bound::listen).transpose()?;
                Ok(run(Rc::new(Worker::new(proxy)), inbox, listener, mailboxes, index))
            })
        });
        Ok(Self { threads: threads.collect::<io::Result<_>>()?, mailboxes })
    }

    /// Stops accepting, closes idle connections, and gives requests in flight `limit` to finish.
    pub fn drain(self, limit: Duration) {
        for mailbox in &self.mailboxes {
            let _ = mailbox.sender.send(Message::Drain(limit));
        }
        self.threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

async fn run(
    worker: Rc<Worker>,
    mut inbox: UnboundedReceiver<Message>,
    listener: Option<Listener>,
    mailboxes: Vec<Mailbox>,
    index: usize,
) {
    let load = mailboxes[index].load.clone();
    let accepting = listener.map(|listener| spawn_local(accept(worker.clone(), listener, mailboxes)));
    spawn_local(worker.clone().upkeep());
    spawn_local(burst::send_bursts());
    let limit = loop {
        match inbox.recv().await {
            Some(Message::Connection(incoming, permit)) => {
                _ = spawn_local(connection::serve(worker.clone(), incoming, permit))
            }
            Some(Message::Drain(limit)) => break limit,
            None => break Duration::ZERO,
        }
    };
    accepting.inspect(|task| task.abort());
    drop(inbox);
    worker.drain.begin();
    let emptied = async {
        while load.load(Relaxed) > 0 {
            sleep(DRAIN_CHECK_EVERY).await;
        }
    };
    if timeout(limit, emptied).await.is_err() {
        tracing::warn!(connections = load.load(Relaxed), "shutdown.timeout has passed; closing what is still open");
    }
}

async fn accept(worker: Rc<Worker>, listener: Listener, mailboxes: Vec<Mailbox>) {
    loop {
        let incoming = listener.accept().await;
        let least_loaded = mailboxes.iter().enumerate().min_by_key(|(_, mailbox)| mailbox.load.load(Relaxed));
        let Some((index, mailbox)) = least_loaded else { return };
        match worker.proxy.connections.admit(worker.view().config(), &incoming, &mailbox.load) {
            Some(permit) if index == 0 => _ = spawn_local(connection::serve(worker.clone(), incoming, permit)),
            Some(permit) => _ = mailbox.sender.send(Message::Connection(incoming, permit)),
            None => {}
        }
    }
}
