# Requests a run from your long-lived actors, and fails unless the run is delivered.
# Save this in .github/workflows/, and request.py in .github/. Only the actors need a model API key.
name: Build a spec
on:
  workflow_dispatch:
    inputs:
      spec:
        description: The path of the spec
        required: true
permissions:
  contents: read
jobs:
  request:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: pip install nats-py
      # The run id is stable across job retries, so a retry waits for the existing run instead of starting another.
      - name: Request a run
        run: python .github/request.py "ci-$GITHUB_RUN_ID" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$SPEC" "$GITHUB_SHA"
        env:
          NATS_URL: ${{ secrets.NATS_URL }}
          SPEC: ${{ inputs.spec }}
