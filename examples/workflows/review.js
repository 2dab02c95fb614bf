export const meta = {
  name: 'review',
  description: 'Reviews a folder from three angles at once, then ranks the findings',
  whenToUse: 'Before a merge. Takes { path }.',
  phases: [{ title: 'Find' }, { title: 'Rank' }],
}

const path = args?.path ?? '.'
const angles = ['wrong results', 'unhandled errors', 'unchecked input']
const schema = {
  type: 'object',
  required: ['findings'],
  properties: {
    findings: {
      type: 'array',
      items: {
        type: 'object',
        required: ['place', 'problem'],
        properties: { place: { type: 'string', description: 'path:line' }, problem: { type: 'string' } },
      },
    },
  },
}

phase('Find')
const reports = await parallel(
  angles.map((angle) => () =>
    agent(`Read the code in ${path} and look only for ${angle}. Report a defect only if you can say what triggers it.`, {
      label: angle,
      agentType: 'explore',
      schema,
    }),
  ),
)
// A failed agent gives null, which must not pass for a clean review.
const unchecked = angles.filter((_, index) => reports[index] === null)
const findings = reports.flatMap((report) => report?.findings ?? [])
if (findings.length === 0) return { summary: 'No findings.', findings, unchecked }

phase('Rank')
const summary = await agent(
  `Check these findings against the code. Drop the false ones, merge repeats, and list the rest, worst first:\n${JSON.stringify(findings)}`,
  { label: 'ranking', agentType: 'explore' },
)
return { summary, findings, unchecked }
