//! Why a request failed, and what might help.

use std::time::{Duration, SystemTime};

use serde_json::Value;
use sidework_output::prefix;

/// How providers say that the prompt does not fit.
const OVERFLOW_SIGNS: [&str; 7] = [
    "context_length_exceeded",
    "context length",
    "context window",
    "context size",
    "context limit",
    "prompt is too long",
    "request_too_large",
];
const STALE_REASONING_SIGNS: [&str; 3] = ["`signature`", "`thinking` block", "invalid_encrypted_content"];
/// A 429 that waiting will not cure.
const SPENT_SIGNS: [&str; 2] = ["insufficient_quota", "spend_limit"];
/// Errors in a stream that are the request's own fault.
const HOPELESS_SIGNS: [&str; 7] = [
    "_policy",
    "data_residency",
    "invalid_request",
    "invalid_prompt",
    "authentication_error",
    "permission_error",
    "billing_error",
];

#[derive(Debug)]
pub struct Failure {
    pub cause: String,
    pub remedy: Remedy,
}

#[derive(Debug, PartialEq)]
pub enum Remedy {
    /// After the delay that the provider named, if it named one.
    Retry(Option<Duration>),
    Shorten,
    /// It no longer accepts reasoning that it gave earlier, as when a gateway has changed the history or the account.
    DropReasoning,
    None,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.cause)
    }
}

impl Failure {
    pub fn passing(cause: String) -> Failure {
        Failure { cause, remedy: Remedy::Retry(None) }
    }

    pub fn fatal(cause: String) -> Failure {
        Failure { cause, remedy: Remedy::None }
    }

    pub fn of_transport(error: reqwest::Error) -> Failure {
        let remedy = if error.is_builder() { Remedy::None } else { Remedy::Retry(None) };
        // The URL may hold a secret.
        Failure {
            cause: format!("the connection to the provider failed: {:#}", anyhow::Error::new(error.without_url())),
            remedy,
        }
    }

    /// An error inside a stream that had begun well.
    pub fn of_event(error: &Value) -> Failure {
        let body = error.to_string();
        let remedy = if has_sign(&body, &HOPELESS_SIGNS) || has_sign(&body, &SPENT_SIGNS) {
            Remedy::None
        } else {
            Remedy::Retry(None)
        };
        Failure::judged(format!("the provider reported an error: {}", message(error).unwrap_or(&body)), &body, remedy)
    }

    pub async fn of_response(mut response: reqwest::Response) -> Failure {
        let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        let seconds =
            |name, scale: f64| Duration::try_from_secs_f64(header(name)?.trim().parse::<f64>().ok()? / scale).ok();
        let date = || httpdate::parse_http_date(header("retry-after")?).ok()?.duration_since(SystemTime::now()).ok();
        let (status, delay) =
            (response.status(), seconds("retry-after-ms", 1000.0).or(seconds("retry-after", 1.0)).or_else(date));
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.ok().flatten().filter(|_| body.len() < 16 << 10) {
            body.extend(chunk);
        }
        let (body, code) = (String::from_utf8_lossy(&body), status.as_u16());
        let parsed: Value = serde_json::from_str(&body).unwrap_or_default();
        let said = message(&parsed["error"]).or(message(&parsed)).unwrap_or(&body).trim();
        let advice = if matches!(code, 401 | 403) { "; check the provider's key" } else { "" };
        let cause =
            format!("the provider answered {code} {}: {said}{advice}", status.canonical_reason().unwrap_or("Error"));
        match code {
            413 => Failure { cause, remedy: Remedy::Shorten },
            400 if has_sign(&body, &STALE_REASONING_SIGNS) => Failure { cause, remedy: Remedy::DropReasoning },
            429 if has_sign(&body, &SPENT_SIGNS) => Failure::fatal(cause),
            408 | 409 | 429 => Failure { cause, remedy: Remedy::Retry(delay) },
            500.. => Failure::judged(cause, &body, Remedy::Retry(delay)),
            _ => Failure::judged(cause, &body, Remedy::None),
        }
    }

    fn judged(cause: String, body: &str, otherwise: Remedy) -> Failure {
        Failure { cause, remedy: if has_sign(body, &OVERFLOW_SIGNS) { Remedy::Shorten } else { otherwise } }
    }

    /// Some providers quote the key that they refuse.
    pub fn without(self, key: Option<&str>) -> Failure {
        let cause = key.filter(|key| key.len() > 3).map_or(self.cause.clone(), |key| self.cause.replace(key, "[key]"));
        Failure { cause: prefix(&cause, 900).into(), ..self }
    }
}

fn message(error: &Value) -> Option<&str> {
    error["message"].as_str().or(error.as_str())
}

fn has_sign(body: &str, signs: &[&str]) -> bool {
    let body = body.to_lowercase();
    signs.iter().any(|sign| body.contains(sign))
}
