//! One error type for every service and client: a stable reason and a sentence for a person.

use std::{collections::HashMap, fmt};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! reasons {
    ($($variant:ident = $text:literal, $code:ident;)*) => {
        /// The `google.rpc.ErrorInfo` reasons. `docs/errors.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($variant),* }

        impl Reason {
            pub const ALL: &[Reason] = &[$(Reason::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self { $(Reason::$variant => $text),* }
            }

            pub fn code(self) -> Code {
                match self { $(Reason::$variant => Code::$code),* }
            }
        }
    };
}

reasons! {
    InvalidArgument = "INVALID_ARGUMENT", InvalidArgument;
    TooLarge = "TOO_LARGE", InvalidArgument;
    BadDirectory = "BAD_DIRECTORY", InvalidArgument;
    SpawnFailed = "SPAWN_FAILED", InvalidArgument;
    UnknownAgentType = "UNKNOWN_AGENT_TYPE", InvalidArgument;
    BadDefinition = "BAD_DEFINITION", InvalidArgument;
    BadScript = "BAD_SCRIPT", InvalidArgument;
    Unauthenticated = "UNAUTHENTICATED", Unauthenticated;
    NotPermitted = "NOT_PERMITTED", PermissionDenied;
    TaskNotFound = "TASK_NOT_FOUND", NotFound;
    SessionNotFound = "SESSION_NOT_FOUND", NotFound;
    AgentNotFound = "AGENT_NOT_FOUND", NotFound;
    WorkflowNotFound = "WORKFLOW_NOT_FOUND", NotFound;
    TokenNotFound = "TOKEN_NOT_FOUND", NotFound;
    RunnerNotFound = "RUNNER_NOT_FOUND", NotFound;
    RequestConflict = "REQUEST_CONFLICT", AlreadyExists;
    TaskLimit = "task.limit_exceeded", ResourceExhausted;
    AgentLimit = "AGENT_LIMIT", ResourceExhausted;
    QuotaExceeded = "QUOTA_EXCEEDED", ResourceExhausted;
    RunnerExhausted = "RUNNER_EXHAUSTED", ResourceExhausted;
    DiskFull = "DISK_FULL", ResourceExhausted;
    LogUnwritable = "LOG_UNWRITABLE", FailedPrecondition;
    LimitUnenforceable = "LIMIT_UNENFORCEABLE", FailedPrecondition;
    NoRunner = "NO_RUNNER", FailedPrecondition;
    SessionClosing = "SESSION_CLOSING", FailedPrecondition;
    ParentStopping = "PARENT_STOPPING", FailedPrecondition;
    WrongState = "WRONG_STATE", FailedPrecondition;
    InputClosed = "INPUT_CLOSED", FailedPrecondition;
    ClaimLost = "CLAIM_LOST", FailedPrecondition;
    QuestionResolved = "QUESTION_RESOLVED", FailedPrecondition;
    WorkflowActive = "WORKFLOW_ACTIVE", FailedPrecondition;
    DepthLimit = "DEPTH_LIMIT", FailedPrecondition;
    NotContinuable = "NOT_CONTINUABLE", FailedPrecondition;
    WorktreeFailed = "WORKTREE_FAILED", FailedPrecondition;
    BadSettings = "BAD_SETTINGS", FailedPrecondition;
    Released = "RELEASED", FailedPrecondition;
    AutoReleased = "AUTO_RELEASED", FailedPrecondition;
    PinUnreadable = "PIN_UNREADABLE", FailedPrecondition;
    PinOrphaned = "PIN_ORPHANED", FailedPrecondition;
    WorkspaceMissing = "WORKSPACE_MISSING", FailedPrecondition;
    WorkspaceChanged = "WORKSPACE_CHANGED", FailedPrecondition;
    DefinitionChanged = "DEFINITION_CHANGED", FailedPrecondition;
    PinnedToolUnavailable = "PINNED_TOOL_UNAVAILABLE", FailedPrecondition;
    ModelUnavailable = "SUBAGENT_MODEL_UNAVAILABLE", FailedPrecondition;
    AcpSessionUnavailable = "ACP_SESSION_UNAVAILABLE", FailedPrecondition;
    StoreWriteFailure = "STORE_WRITE_FAILURE", FailedPrecondition;
    WatchLagged = "WATCH_LAGGED", Aborted;
    TimedOut = "TIMED_OUT", DeadlineExceeded;
    Unavailable = "UNAVAILABLE", Unavailable;
    StoreUnavailable = "STORE_UNAVAILABLE", Unavailable;
    RecordUnreadable = "RECORD_UNREADABLE", DataLoss;
    Internal = "INTERNAL", Internal;
}

impl Reason {
    pub fn parse(text: &str) -> Option<Reason> {
        Reason::ALL.iter().copied().find(|reason| reason.as_str() == text)
    }

    pub fn error(self, message: impl fmt::Display) -> Error {
        Error { reason: self, message: message.to_string() }
    }
}

const NO_CONNECTION: &str = "the connection failed: ";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub reason: Reason,
    /// Names the cause and says what to do next.
    pub message: String,
}

impl Error {
    /// Whether the same call may succeed once a service is back.
    pub fn is_transient(&self) -> bool {
        self.reason.code() == Code::Unavailable
    }

    /// Whether no service was heard from at all.
    pub fn is_of_the_connection(&self) -> bool {
        self.message.starts_with(NO_CONNECTION)
    }
}

/// Returns early with an error: `fail!(TaskNotFound, "no task {id}")`.
#[macro_export]
macro_rules! fail {
    ($reason:ident, $($message:tt)*) => {
        return Err($crate::Reason::$reason.error(format_args!($($message)*)).into())
    };
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason.as_str(), self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for Status {
    fn from(mut error: Error) -> Status {
        // The message travels twice in headers, which clients cap at 8 KiB.
        error.message.truncate(error.message.floor_char_boundary(1500));
        let details = ErrorDetails::with_error_info(error.reason.as_str(), "sidework", HashMap::new());
        Status::with_error_details(error.reason.code(), error.to_string(), details)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Error {
        if let Some(reason) = status.get_details_error_info().and_then(|info| Reason::parse(&info.reason)) {
            let message = status.message().split_once(": ").map_or(status.message(), |(_, rest)| rest);
            return reason.error(message);
        }
        // No service gave this status, so the transport did.
        let reason = match status.code() {
            Code::OutOfRange => Reason::TooLarge,
            Code::DeadlineExceeded => Reason::TimedOut,
            // tonic's words for a caller's deadline.
            Code::Cancelled if status.message() == "Timeout expired" => Reason::TimedOut,
            Code::Internal if status.message().starts_with("failed to decode Protobuf message") => {
                return Reason::InvalidArgument
                    .error("the message cannot be decoded; JSON values may nest 30 levels deep");
            }
            Code::Unimplemented => Reason::Internal,
            _ => Reason::Unavailable,
        };
        let opening = if reason == Reason::Unavailable { NO_CONNECTION } else { "" };
        match std::error::Error::source(&status).map(root_cause).filter(|cause| !status.message().contains(cause)) {
            Some(cause) => reason.error(format_args!("{opening}{}: {cause}", status.message())),
            None => reason.error(format_args!("{opening}{}", status.message())),
        }
    }
}

/// The innermost error, which for a connection is the one that says what is wrong.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

impl From<Error> for crate::keeper::Refusal {
    fn from(error: Error) -> Self {
        Self { reason: error.reason.as_str().into(), message: error.message }
    }
}

impl From<crate::keeper::Refusal> for Error {
    fn from(refusal: crate::keeper::Refusal) -> Self {
        Reason::parse(&refusal.reason).unwrap_or(Reason::Internal).error(refusal.message)
    }
}
