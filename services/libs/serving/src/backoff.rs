use std::time::Duration;

/// The pauses between tries to reach a service that is restarting: short at first, at most a quarter second.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub async fn pause(&mut self) {
        self.0 = (self.0 + self.0 / 2 + 2).min(250);
        tokio::time::sleep(Duration::from_millis(self.0.into())).await;
    }

    /// Repeats `call` for as long as it fails only because its service is away.
    pub async fn retry<T, F>(mut call: impl FnMut() -> F) -> sidework_proto::Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        let mut backoff = Backoff::default();
        loop {
            match call().await.map_err(sidework_proto::Error::from) {
                Err(error) if error.is_transient() => backoff.pause().await,
                other => return other.map(tonic::Response::into_inner),
            }
        }
    }
}
