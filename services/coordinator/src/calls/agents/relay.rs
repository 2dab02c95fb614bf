//! Passing on a transcript or a journal, which the subagent service keeps.

use futures::Stream;
use sidework_proto::{Error, Result};
use sidework_serving::Backoff;
use tonic::{Response, Status, Streaming};

use crate::peers::{PATIENCE, ask};

/// Follows a log of the subagent service from `position`, across its restarts, until `over` and then to its end.
pub fn relay<'a, T: 'a, F>(
    mut position: i64,
    over: impl Future<Output = Result<()>> + 'a,
    read: impl Fn(i64, bool) -> F + 'a,
    position_of: fn(&T) -> i64,
) -> impl Stream<Item = Result<T>> + 'a
where
    F: Future<Output = Result<Response<Streaming<T>>, Status>>,
{
    async_stream::try_stream! {
        let (mut over, mut follow, mut backoff) = (Box::pin(over), true, Backoff::default());
        'reading: loop {
            let mut items = ask("subagent service", PATIENCE, || read(position, follow)).await?;
            loop {
                let next = tokio::select! {
                    item = items.message() => Ok(Some(item.map_err(Error::from))),
                    over = &mut over, if follow => over.map(|()| None),
                };
                match next? {
                    Some(Ok(Some(item))) => {
                        position = position.max(position_of(&item));
                        yield item;
                        continue;
                    }
                    Some(Ok(None)) if !follow => break 'reading,
                    Some(Err(error)) if !error.is_transient() => Err(error)?,
                    Some(_) => backoff.pause().await,
                    None => follow = false,
                }
                break;
            }
        }
    }
}
