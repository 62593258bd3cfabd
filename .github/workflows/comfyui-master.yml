# The other tests run on a fixed ComfyUI. This shows what its newest code has broken, before users update to it.
name: ComfyUI master

on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      COMFYUI_PATH: ${{ github.workspace }}/ComfyUI
      CHROMIUM: /usr/bin/google-chrome
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          path: ComfyUI-Qwen-Fast
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          repository: Comfy-Org/ComfyUI
          ref: master
          path: ComfyUI
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Note ComfyUI's commit
        run: git -C "$COMFYUI_PATH" log -1 --format='ComfyUI %H, %cs' >>"$GITHUB_STEP_SUMMARY"
      - name: Make room for the packages and the seeded models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # Nothing is cached: ./run installs this commit's own requirements, and their pins change often.
      - name: Test
        working-directory: ComfyUI-Qwen-Fast
        env:
          PIP_NO_CACHE_DIR: "1"
        run: ./run test -q -n 2 --dist loadfile --no-loadscope-reorder
