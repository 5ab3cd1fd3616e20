//! The one way in to the limiter, for HTTP, gRPC and embedding alike.

use std::borrow::Cow;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use quotamesh_protocol::Now;
use quotamesh_protocol::request::{Decision, Invalid, Refusal, Reply, Request};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::Node;

type Outcome = Result<Decision, Invalid>;

/// Labels as a front end gathers them, mostly from the bytes of a request.
pub(crate) type Labels<'a> = SmallVec<[(Cow<'a, str>, Cow<'a, str>); 4]>;

/// The form that a [`Charge`](crate::Charge) takes.
pub(crate) fn borrowed<'a>(labels: &'a Labels) -> SmallVec<[(&'a str, &'a str); 4]> {
    labels.iter().map(|(name, value)| (&**name, &**value)).collect()
}

/// The answer to a check, to be awaited. It is ready at once unless it needs a loan or the disk.
#[must_use = "the charge is made whether or not the answer is read"]
#[expect(clippy::large_enum_variant, reason = "the large variant is the common one, and must not allocate")]
pub enum Verdict {
    /// Empty once it has been awaited.
    Ready(Option<Outcome>),
    Waiting(oneshot::Receiver<Outcome>),
}

impl Node {
    /// Charges every limit that applies to `request`, or none. The charge starts at the call, not at the `await`.
    #[inline]
    pub fn check(&self, request: &Request<'_>) -> Verdict {
        self.check_at(self.now(), request)
    }

    /// Lets a batch share one reading of the clock.
    #[inline]
    pub(crate) fn check_at(&self, now: Now, request: &Request<'_>) -> Verdict {
        let mut waiting = None;
        let later = || -> Reply {
            let (sender, receiver) = oneshot::channel();
            waiting = Some(receiver);
            Box::new(move |outcome| _ = sender.send(outcome))
        };
        match self.limiter().check(now, request, later).transpose() {
            Some(outcome) => outcome.into(),
            None => Verdict::Waiting(waiting.expect("the limiter asks for a reply when it gives no answer")),
        }
    }
}

impl From<Outcome> for Verdict {
    fn from(outcome: Outcome) -> Verdict {
        Verdict::Ready(Some(outcome))
    }
}

impl Future for Verdict {
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        // A reply is dropped only by a node that is stopping, which must refuse rather than fail.
        let stopped = |_| Ok(Decision { refusal: Some(Refusal::ShareUnreachable), ..Decision::default() });
        match self.get_mut() {
            Verdict::Ready(outcome) => Poll::Ready(outcome.take().expect("a verdict is awaited only once")),
            Verdict::Waiting(receiver) => receiver.poll_unpin(context).map(|sent| sent.unwrap_or_else(stopped)),
        }
    }
}
