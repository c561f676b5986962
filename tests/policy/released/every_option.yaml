version: 1
repetition_penalty: 1.2
frequency_penalty: -0.5
presence_penalty: 0.0
repetition_form: logprob
no_repeat_ngram_size: 3
dry_multiplier: 0.8
dry_base: 2.0
dry_allowed_length: 3
window: 64
count_prompt: assistant
exempt:
- text: '13'
  share: 0.5
- id: 13
  share: 1.0
- pattern: a.b
  flags: is
  share: 0.25
- text: 'no'
  share: 0.0
penalize:
- 'null'
- 'null'
- id: 7
- 1e3
- " - x: y\N"
protect: []
languages:
- de
- ja
stopwords:
- 'on'
- '2024'
logit_bias:
- text: delve
  bias: -inf
- id: 5
  bias: 2.0
mode: prose
modes:
  code:
    exempt: {}
  json: {}
loop_guard: false
loop_patience: 2.0
loop_exit: close
