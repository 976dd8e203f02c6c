//! A task with no executor. The model says when it runs, so a lost wake-up stays lost.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::error::Denied;
use crate::queue::WaitOptions;
use crate::race::Limiter;

type Answer = Result<Duration, Denied>;

pub struct Task {
    future: Pin<Box<dyn Future<Output = Answer> + Send>>,
    is_woken: Arc<Flag>,
    answer: Option<Answer>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Task {
    /// Polls `future` once.
    pub fn start(future: impl Future<Output = Answer> + Send + 'static) -> Self {
        let is_woken = Arc::new(Flag(false.into()));
        Self { future: Box::pin(future), is_woken, answer: None }.polled()
    }

    /// Polls it once more, whether or not it has been woken.
    pub fn polled(mut self) -> Self {
        self.poll();
        self
    }

    /// Polls it for as long as it has been woken.
    pub fn answer(&mut self) -> Option<Answer> {
        while self.answer.is_none() && self.is_woken.0.load(Relaxed) {
            self.poll();
        }
        self.answer
    }

    pub fn is_granted(&mut self) -> bool {
        self.answer().is_some_and(|answer| answer.is_ok())
    }

    fn poll(&mut self) {
        self.is_woken.0.store(false, Relaxed);
        let waker = Waker::from(Arc::clone(&self.is_woken));
        if self.answer.is_none()
            && let Poll::Ready(answer) = self.future.as_mut().poll(&mut Context::from_waker(&waker))
        {
            self.answer = Some(answer);
        }
    }
}

/// Runs the tasks until none is woken, and says which have been granted.
pub fn granted<const N: usize>(mut tasks: [&mut Task; N]) -> [bool; N] {
    while tasks.iter().any(|task| task.answer.is_none() && task.is_woken.0.load(Relaxed)) {
        tasks.iter_mut().for_each(|task| _ = task.answer());
    }
    tasks.map(Task::is_granted)
}

pub fn wait(limiter: &Limiter, permits: u64) -> Task {
    wait_with(limiter, permits, WaitOptions::new())
}

pub fn wait_with(limiter: &Limiter, permits: u64, options: WaitOptions) -> Task {
    let limiter = Arc::clone(limiter);
    Task::start(async move { limiter.acquire_async_with(permits, options).await })
}
