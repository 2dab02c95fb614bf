//! The data of a response's server-sent events, in time that is linear in its length however long a line is.

use std::time::Duration;

use super::Failure;

const LONGEST_STREAM: usize = 128 << 20;

pub struct Events {
    response: reqwest::Response,
    stall: Duration,
    received: usize,
    unread: bytes::Bytes,
}

pub fn stalled(stall: Duration) -> Failure {
    Failure::passing(format!("the provider sent nothing for {} s (subagents.stall_timeout)", stall.as_secs_f64()))
}

impl Events {
    pub fn new(response: reqwest::Response, stall: Duration) -> Events {
        Events { response, stall, received: 0, unread: Default::default() }
    }

    /// `None` at the end, which drops an event that was not finished.
    pub async fn next(&mut self) -> Result<Option<String>, Failure> {
        let mut data = String::new();
        while let Some(line) = self.line().await? {
            let line = String::from_utf8_lossy(&line);
            match line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
                "" if !data.trim().is_empty() => return Ok(Some(data)),
                line => data.extend(line.strip_prefix("data:").into_iter().flat_map(|rest| [rest, "\n"])),
            }
        }
        Ok(None)
    }

    async fn line(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        let mut line = Vec::new();
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                line.extend_from_slice(&self.unread.split_to(end + 1));
                return Ok(Some(line));
            }
            line.extend_from_slice(&std::mem::take(&mut self.unread));
            // Any bytes count as life, since some servers send only comments while the model thinks.
            let chunk =
                tokio::time::timeout(self.stall, self.response.chunk()).await.map_err(|_| stalled(self.stall))?;
            let Some(chunk) = chunk.map_err(Failure::of_transport)? else { return Ok(None) };
            self.received += chunk.len();
            if self.received > LONGEST_STREAM {
                return Err(Failure::fatal("the provider's reply is longer than 128 MiB".into()));
            }
            self.unread = chunk;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_mark_comments_and_empty_events_are_passed_over() {
        let long = "x".repeat(8 << 20);
        let body = format!(
            "\u{feff}data: 1\r\n\r\n: ping\n\ndata:\n\nevent: e\ndata:[2,\ndata: 3]\n\ndata: {long}\n\ndata: cut"
        );
        let chunks: Vec<_> = body.as_bytes().chunks(1000).map(|chunk| std::io::Result::Ok(chunk.to_vec())).collect();
        let response = http::Response::new(reqwest::Body::wrap_stream(futures::stream::iter(chunks)));
        let (mut events, mut seen) = (Events::new(response.into(), Duration::MAX), Vec::new());
        while let Some(data) = events.next().await.ok().unwrap() {
            seen.push(data.replace([' ', '\n'], ""));
        }
        assert!(seen == ["1", "[2,3]", &long]);
    }
}
