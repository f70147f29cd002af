# How the model is served in production, so that the gate judges what would be shipped.
evaluations: []           # The gate needs neither the speed profile nor the family-friendly score.
formatter: chat_template
generation_params:
  temperature: 0.8
  top_p: 0.95
  best_of: 1              # A package has no ranker.
  max_output_tokens: 128
