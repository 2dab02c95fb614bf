//! `questions` and `answer`.

use anyhow::{Context as _, Result, bail};
use clap::Args;
use dialoguer::{Input, MultiSelect, Select};
use sidework_client::{call, id, v1::*};
use sidework_output::one_line;

use crate::{Context, print, terminal};

#[derive(Args)]
pub struct List {
    /// Look only in the session, not in all
    #[arg(long)]
    this_session: bool,
}

#[derive(Args)]
pub struct Respond {
    /// Without one: the question that has waited longest
    task_id: Option<String>,
    /// One for each item: an option's label or number, several of those with commas, your own words, or "" to skip
    answers: Vec<String>,
    /// Decline to answer
    #[arg(long, conflicts_with = "answers")]
    dismiss: bool,
}

async fn pending(context: &Context, all_sessions: bool) -> Result<ListQuestionsResponse> {
    let request = ListTasksRequest { kind: "question".into(), all_sessions, ..Default::default() };
    Ok(ListQuestionsResponse {
        questions: crate::tasks::list(context, request, usize::MAX).await?.tasks,
        ..Default::default()
    })
}

fn label(option: &QuestionOption) -> String {
    let text = if option.description.is_empty() {
        option.label.clone()
    } else {
        format!("{}: {}", option.label, option.description)
    };
    one_line(&text).into()
}

pub fn describe(task: &Task) -> String {
    let mut lines =
        vec![format!("{} (session {}, waiting {})", task.task_id, one_line(&task.session_id), print::elapsed(task))];
    for item in task.question().into_iter().flat_map(|question| &question.items) {
        lines.push(format!(
            "  {}{}",
            print::text(&item.question).replace('\n', "\n  "),
            if item.multi_select { " (any number)" } else { "" }
        ));
        lines.extend((1..).zip(&item.options).map(|(number, option)| format!("    {number}. {}", label(option))));
    }
    lines.join("\n")
}

impl List {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        context.show(&pending(context, !self.this_session).await?, |found| match &found.questions[..] {
            [] => "No question is waiting.".into(),
            questions => questions.iter().rev().map(describe).collect::<Vec<_>>().join("\n\n"),
        })
    }
}

impl Respond {
    pub(crate) fn picking(task_id: String) -> Respond {
        Respond { task_id: Some(task_id), answers: Vec::new(), dismiss: false }
    }

    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let client = &context.client;
        let task = match self.task_id {
            Some(task_id) => call!(client.tasks.get_task(GetTaskRequest { task_id, ..Default::default() })).await?.task,
            None => pending(context, true).await?.questions.pop(),
        };
        let task = task.context("no question is waiting")?;
        let (task_id, request_id) = (task.task_id.clone(), id::unique());
        let items = &task.question().with_context(|| format!("{task_id} is not a question"))?.items;
        // For one that has ended, the server's refusal says how.
        if self.dismiss || !task.is_running() {
            let dismissed = call!(client.questions.dismiss_question(DismissQuestionRequest {
                task_id,
                request_id,
                ..Default::default()
            }))
            .await?;
            return context.show(&dismissed, |_| "Dismissed.".into());
        }
        let answers = match self.answers.len() {
            0 if terminal::is_attended() => items.iter().map(pick).collect::<Result<_>>()?,
            count if count == items.len() => {
                items.iter().zip(&self.answers).map(|(item, given)| interpret(item, given)).collect()
            }
            _ => bail!("give {} answer(s), one for each item of:\n{}", items.len(), describe(&task)),
        };
        let answered = call!(client.questions.answer_question(AnswerQuestionRequest {
            task_id,
            answers,
            request_id,
            ..Default::default()
        }))
        .await?;
        let dismissed = answered
            .task
            .as_ref()
            .and_then(Task::question)
            .is_some_and(|question| question.state() == QuestionState::Dismissed);
        context.show(&answered, |_| if dismissed { "Dismissed." } else { "Answered." }.into())
    }
}

/// A label beats a number, since an option may be called "2".
fn interpret(item: &QuestionItem, given: &str) -> Answer {
    let find = |word: &str| {
        let (word, labels) = (word.trim(), || item.options.iter().map(|option| &option.label));
        let numbered = || labels().nth(word.parse::<usize>().ok()?.checked_sub(1)?);
        labels()
            .find(|label| *label == word)
            .or_else(|| labels().find(|label| label.to_lowercase() == word.to_lowercase()))
            .or_else(numbered)
            .cloned()
    };
    match find(given).map(|label| vec![label]).or_else(|| given.split(',').map(find).collect()) {
        Some(labels) => Answer { labels, text: String::new() },
        None => Answer { labels: Vec::new(), text: given.into() },
    }
}

fn pick(item: &QuestionItem) -> Result<Answer> {
    print::note(print::text(&item.question));
    let choices: Vec<_> = item.options.iter().map(label).chain(["Something else…".into()]).collect();
    let picked = if item.multi_select {
        print::note("(Space marks, Enter confirms, Esc leaves it unanswered)");
        MultiSelect::new().items(&choices).interact_opt()?
    } else {
        Select::new().items(&choices).default(0).interact_opt()?.map(|index| vec![index])
    };
    let picked = picked.context("left unanswered")?;
    let text = if picked.contains(&item.options.len()) {
        Input::new().with_prompt("Your answer").interact_text()?
    } else {
        String::new()
    };
    Ok(Answer {
        labels: picked.iter().filter_map(|index| item.options.get(*index)).map(|option| option.label.clone()).collect(),
        text,
    })
}
