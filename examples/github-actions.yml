# Copy to .github/workflows/attention.yml. It expects in your repository:
#   requirements-ci.txt          attncheck, torch and whatever your kernel needs
#   attncheck.toml               the suite and its backends (`attncheck init` writes one)
#   attncheck-baseline.json.gz   optional: a gzipped report.json. With it, only regressions fail.
name: Attention conformance

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  BASELINE: attncheck-baseline.json.gz

jobs:
  shard:
    # Without a GPU, Triton kernels run in the interpreter. For CUDA kernels, give your GPU runner's label.
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements-ci.txt
      - run: pip install -r requirements-ci.txt
      - name: Run one shard
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        # Status 1 is a verdict, and the gate gives that for the whole suite. Status 2 means that it could not run.
        run: |
          against=()
          if [ -f "$BASELINE" ]; then against=(--baseline "$BASELINE"); fi
          attncheck run --config attncheck.toml --shard "$SHARD" --out shard "${against[@]}" || [ $? -eq 1 ]
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: shard
          overwrite: true
          retention-days: 3

  gate:
    needs: shard
    # A skipped job would satisfy a required check, so this one runs, and fails, when a shard is missing.
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements-ci.txt
      - run: pip install -r requirements-ci.txt
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - name: Merge the shards and judge them
        run: |
          against=()
          if [ -f "$BASELINE" ]; then against=(--baseline "$BASELINE"); fi
          attncheck merge shards/* --out report "${against[@]}"
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: attncheck-report
          path: report
          overwrite: true
