# Usage: paddock submit MODEL --spec examples/spec.yaml
# Every field is optional. docs/submissions.md lists them all.
model_name: My first submission
quantization: auto  # or s0 (int8 weights), q4 (GPTQ int4), fp8 (FP8 weights and activations), none
formatter: chatml   # the prompt format; or default, llama3, chat_template
generation_params:
  temperature: 0.8
  top_p: 0.95
  best_of: 4        # candidates to sample; the ranker picks one of them
  max_input_tokens: 512
  max_output_tokens: 64
  stopping_words: ["\n", "{user_name}:"]
