# The deployments, defined once. `paddock up` serves them on one machine, all named `default`.
# `paddock cluster install` puts them into work pools, the GPU flows once for each GPU class.
#
# Concurrency limits are per deployment, so a waiting parent flow never blocks its child flows.
# On one machine the heavy flows also take turns under the machine lock. In a GPU pool the
# slots are the only limit.
#
# Between the scheduled runs of `leaderboard` and `reconcile`, flows/support/watcher.py checks every
# 60 s and 30 s respectively whether the flow has work, and starts it if so.
name: paddock
pull: []

deployments:
  - name: default
    entrypoint: flows.submit.submit
    work_pool:
      name: cpu

  - name: default
    entrypoint: flows.deploy.deploy
    work_pool:
      name: cpu
    concurrency_limit: 16
    triggers:
      - name: deploy each new submission
        expect: [paddock.submission.created]
        match:
          prefect.resource.id: paddock.submission.*
        parameters:
          submission_id: "{{ event.payload.submission_id }}"

  - name: "{{ $GPU_CLASS }}"
    entrypoint: flows.quantize.quantize
    work_pool:
      name: "{{ $GPU_CLASS }}"
    concurrency_limit: 2

  - name: "{{ $GPU_CLASS }}"
    entrypoint: flows.profile.profile
    work_pool:
      name: "{{ $GPU_CLASS }}"
    concurrency_limit: 2

  - name: default
    entrypoint: flows.score.score
    work_pool:
      name: cpu
    concurrency_limit: 2

  - name: default
    entrypoint: flows.teardown.teardown
    work_pool:
      name: cpu
    concurrency_limit: 4

  - name: default
    entrypoint: flows.leaderboard.leaderboard
    work_pool:
      name: cpu
    schedules:
      - interval: 14400
    concurrency_limit: 1

  # No concurrency limit: a dead run would count against it, and block the run that cleans it up.
  - name: default
    entrypoint: flows.reconcile.reconcile
    work_pool:
      name: cpu
    schedules:
      - interval: 14400

  - name: default
    entrypoint: flows.judge.judge
    work_pool:
      name: cpu
    concurrency_limit: 1

  - name: "{{ $GPU_CLASS }}"
    entrypoint: flows.train_reward.train_reward
    work_pool:
      name: "{{ $GPU_CLASS }}"
    concurrency_limit: 1
