//! The threads that serve requests. The first also accepts connections, and gives each to the least loaded.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, mem};

use ahash::AHashMap;
use arc_swap::{ArcSwap, Cache};
use bytes::BytesMut;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::bounds::ConnectionPermit;
use super::hints::Streak;
use super::meters::Meters;
use super::quota::Listing;
use super::upstream::Pool;
use super::{Live, Proxy, burst, connection};
use crate::config::Config;
use crate::limiter::Rules;
use crate::net::{Bound, Incoming, Listener, spawn_runtime};

const UPKEEP_EVERY: Duration = Duration::from_secs(1);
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
            let (proxy, port, mailboxes) = (proxy.clone(), port.take(), mailboxes.clone());
            spawn_runtime(&format!("proxy-{index}"), move || {
                let listener = port.map(Bound::listen).transpose()?;
                Ok(Rc::new(Worker::new(proxy)).run(inbox, listener, mailboxes, index))
            })
        });
        Ok(Self { threads: threads.collect::<io::Result<_>>()?, mailboxes })
    }

    /// Stops accepting, closes idle connections, and gives requests in flight `patience` to finish.
    pub fn drain(self, patience: Duration) {
        for mailbox in &self.mailboxes {
            let _ = mailbox.sender.send(Message::Drain(patience));
        }
        self.threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

/// A worker's own handle on the settings, so that a request touches no count that other threads do.
pub(super) struct View {
    live: Arc<Live>,
    pub pool: Rc<Pool>,
    pub last_listing: RefCell<Listing>,
}

impl View {
    #[inline]
    pub fn config(&self) -> &Config {
        &self.live.config
    }

    #[inline]
    pub fn rules(&self) -> &Rules {
        &self.live.rules
    }
}

pub(super) struct Worker {
    pub proxy: Arc<Proxy>,
    pub meters: Meters,
    pub streak: RefCell<Streak>,
    pub draining: Cell<bool>,
    /// For a [`super::pen::Pen`].
    pub scratch: RefCell<BytesMut>,
    pub spare_batch: Cell<BytesMut>,
    /// Every connection's task, by its client's address in memory, to be woken for the drain.
    pub tasks: RefCell<AHashMap<usize, Waker>>,
    latest: RefCell<Cache<Arc<ArcSwap<Live>>, Arc<Live>>>,
    view: RefCell<Rc<View>>,
}

impl Worker {
    fn new(proxy: Arc<Proxy>) -> Self {
        let view = RefCell::new(Rc::new(View {
            live: proxy.live.load_full(),
            pool: Rc::default(),
            last_listing: RefCell::default(),
        }));
        let latest = RefCell::new(Cache::new(proxy.live.clone()));
        let (meters, streak, draining, scratch, spare_batch, tasks) = Default::default();
        Self { proxy, meters, streak, draining, scratch, spare_batch, tasks, latest, view }
    }

    #[inline]
    pub fn view(&self) -> Rc<View> {
        let (mut latest, mut view) = (self.latest.borrow_mut(), self.view.borrow_mut());
        let live = latest.load();
        if !Arc::ptr_eq(live, &view.live) {
            let (new, old) = (&live.config.settings, &view.config().settings);
            let same_upstream = new.upstream == old.upstream && new.upstream_ca_file == old.upstream_ca_file;
            *view = Rc::new(View {
                live: live.clone(),
                last_listing: RefCell::default(),
                pool: if same_upstream { view.pool.clone() } else { Rc::default() },
            });
        }
        view.clone()
    }

    async fn run(
        self: Rc<Self>,
        mut inbox: UnboundedReceiver<Message>,
        listener: Option<Listener>,
        mailboxes: Vec<Mailbox>,
        index: usize,
    ) {
        let load = mailboxes[index].load.clone();
        let accepting = listener.map(|listener| spawn_local(self.clone().accept(listener, mailboxes)));
        spawn_local(self.clone().upkeep());
        spawn_local(burst::carry());
        let patience = loop {
            match inbox.recv().await {
                Some(Message::Connection(incoming, permit)) => {
                    _ = spawn_local(connection::serve(self.clone(), incoming, permit))
                }
                Some(Message::Drain(patience)) => break patience,
                None => break Duration::ZERO,
            }
        };
        accepting.inspect(|task| task.abort());
        drop(inbox);
        self.draining.set(true);
        mem::take(&mut *self.tasks.borrow_mut()).into_iter().for_each(|(_, task)| task.wake());
        let emptied = async {
            while load.load(Relaxed) > 0 {
                sleep(DRAIN_CHECK_EVERY).await;
            }
        };
        if timeout(patience, emptied).await.is_err() {
            tracing::warn!(connections = load.load(Relaxed), "shutdown.timeout has passed; closing what is still open");
        }
    }

    async fn accept(self: Rc<Self>, listener: Listener, mailboxes: Vec<Mailbox>) {
        loop {
            let incoming = listener.accept().await;
            let least_loaded = mailboxes.iter().enumerate().min_by_key(|(_, mailbox)| mailbox.load.load(Relaxed));
            let Some((index, mailbox)) = least_loaded else { return };
            match self.proxy.connections.admit(self.view().config(), &incoming, &mailbox.load) {
                Some(permit) if index == 0 => _ = spawn_local(connection::serve(self.clone(), incoming, permit)),
                Some(permit) => _ = mailbox.sender.send(Message::Connection(incoming, permit)),
                None => {}
            }
        }
    }

    async fn upkeep(self: Rc<Self>) {
        loop {
            sleep(UPKEEP_EVERY).await;
            self.view().pool.prune();
            // The allocator gives memory back only on the thread that allocated it.
            mimalloc::collect(false);
        }
    }
}
