-- The last message of a rollout's prompt, from its dataset row.
coalesce(
    metadata ->> '$.dataset.raw_prompt[#-1].content', metadata ->> '$.dataset.prompt[#-1].content',
    metadata ->> '$.dataset.raw_prompt.values[#-1].content', metadata ->> '$.dataset.prompt.values[#-1].content'
)
