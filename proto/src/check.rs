//! The findings that `Diagnose` and `sidework doctor` report.

use crate::v1::Check;

impl Check {
    /// `outcome` is what was found, or the fault and how to mend it.
    pub fn new(subject: impl Into<String>, outcome: Result<String, String>) -> Check {
        Check { subject: subject.into(), ok: outcome.is_ok(), detail: outcome.unwrap_or_else(|fault| fault) }
    }
}
