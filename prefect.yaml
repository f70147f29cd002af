# The deployments, defined once. `paddock up` serves them on one machine.
#
# Limits are per deployment, so a flow that only waits never keeps its children from starting.
# The heavy flows (quantize, profile, score) also take turns under one lock in the ledger.
name: paddock
pull: []

deployments:
  - name: default
    entrypoint: flows.submit.submit

  - name: default
    entrypoint: flows.deploy.deploy
    concurrency_limit: 16
    triggers:
      - name: deploy each new submission
        expect: [paddock.submission.created]
        match:
          prefect.resource.id: paddock.submission.*
        parameters:
          submission_id: "{{ event.payload.submission_id }}"

  - name: default
    entrypoint: flows.quantize.quantize
    concurrency_limit: 2

  - name: default
    entrypoint: flows.profile.profile
    concurrency_limit: 2

  - name: default
    entrypoint: flows.score.score
    concurrency_limit: 2

  - name: default
    entrypoint: flows.teardown.teardown
    concurrency_limit: 4

  - name: default
    entrypoint: flows.leaderboard.leaderboard
    schedules:
      - interval: 60
    concurrency_limit: 1

  - name: default
    entrypoint: flows.judge.judge
    concurrency_limit: 1
