//! A result that must match a JSON Schema. The model gives it through a tool, and is shown its mistakes.

use serde_json::Value;
use sidework_output::prefix;
use sidework_proto::{Reason, Result};

use crate::{
    claim::Outcome,
    providers::Tool,
    transcript::{Call, Entry, Reply},
};

pub const TOOL: &str = "StructuredOutput";
const ATTEMPTS: usize = 5;

pub struct Structured(jsonschema::Validator);

pub enum Verdict {
    Over(Outcome),
    Continue,
    /// Tell the model this.
    Remind(String),
}

pub fn tool(schema: &Value) -> Tool {
    let description =
        "Gives your final result. Call it once, when the work is done; your answer counts only in this form.";
    Tool::new(TOOL.into(), description.into(), schema)
}

impl Structured {
    pub fn new(schema: &Value) -> Result<Structured> {
        jsonschema::validator_for(schema).map(Structured).map_err(|error| Reason::InvalidArgument.error(error))
    }

    fn check(&self, text: &str) -> Result<String, String> {
        let value =
            Value::Object(serde_json::from_str(text).map_err(|error| format!("it is not a JSON object: {error}"))?);
        let describe = |error: jsonschema::ValidationError| {
            format!("at \"{}\": {}", error.instance_path(), prefix(&error.to_string(), 400))
        };
        let faults: Vec<_> = self.0.iter_errors(&value).take(10).map(describe).collect();
        // The model's own text keeps the order of its keys.
        if faults.is_empty() { Ok(text.trim().into()) } else { Err(faults.join("; ")) }
    }

    /// The tool's result, and whether it is an error.
    pub fn check_call(&self, call: &Call) -> (String, bool) {
        match self.check(&call.arguments) {
            Ok(_) => ("Accepted.".into(), false),
            Err(faults) => {
                (format!("The result does not match the schema: {faults}. Call {TOOL} again, corrected."), true)
            }
        }
    }

    /// What one reply offers as the result: its call of the tool, or its text if it calls nothing.
    fn attempt(&self, reply: &Reply) -> Option<Result<String, String>> {
        let offers = reply.calls().filter(|call| call.name == TOOL).map(|call| self.check(&call.arguments));
        let unfenced = || self.check(reply.text().trim().trim_start_matches("```json").trim_matches('`'));
        offers.reduce(Result::or).or_else(|| reply.calls().next().is_none().then(unfenced))
    }

    /// `reply` is the last of `stint`.
    pub fn judge(&self, reply: &Reply, stint: &[Entry]) -> Verdict {
        let failures = || {
            stint.iter().filter_map(Entry::reply).filter(|reply| matches!(self.attempt(reply), Some(Err(_)))).count()
        };
        match self.attempt(reply) {
            Some(Ok(result)) => Verdict::Over(Outcome::succeeded(result)),
            Some(Err(faults)) if failures() >= ATTEMPTS => Verdict::Over(Outcome::failed(
                "schema",
                format_args!("its result still did not match after {ATTEMPTS} attempts: {faults}"),
            )),
            Some(Err(_)) if reply.calls().next().is_none() => {
                Verdict::Remind(format!("Give your result by calling the {TOOL} tool."))
            }
            _ => Verdict::Continue,
        }
    }
}
