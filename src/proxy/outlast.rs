//! Finishing a request after its client has left, where only the upstream's reply can say what it cost.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::task::spawn_local;

/// Set once the upstream has been given such a request.
pub(super) type MustFinish = Rc<Cell<bool>>;

/// hyper drops a request's future when its client leaves. This one then goes on as a task, if it must finish.
pub(super) struct Outlasting<F: Future + 'static> {
    /// `None` once it has finished.
    future: Option<Pin<Box<F>>>,
    must_finish: Option<MustFinish>,
}

impl<F: Future> Outlasting<F> {
    pub fn new(future: Pin<Box<F>>, must_finish: Option<MustFinish>) -> Self {
        Self { future: Some(future), must_finish }
    }
}

impl<F: Future> Future for Outlasting<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Some(future) = &mut self.future else { return Poll::Pending };
        let output = ready!(future.as_mut().poll(cx));
        self.future = None;
        Poll::Ready(output)
    }
}

impl<F: Future> Drop for Outlasting<F> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take_if(|_| self.must_finish.as_deref().is_some_and(Cell::get)) {
            spawn_local(async move { drop(future.await) });
        }
    }
}
