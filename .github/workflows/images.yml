name: Images

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compose:
    name: Build the CPU image and run the compose cluster
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v6
      - run: make image
      - name: Install the tests
        run: |
          uv venv --python 3.11
          uv pip install --constraints constraints.txt --torch-backend cpu '.[dev]'
      # The test skips where no engine answers, which here must be a failure.
      - run: docker info
      - run: .venv/bin/pytest -rs tests/deploy/test_docker.py
        env:
          DOCKER_HOST: unix:///var/run/docker.sock

  cuda:
    name: Build the CUDA image
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make image TARGET=cuda
      - name: Check what can be checked without a GPU
        run: |
          docker run --rm kvrelay:cuda --version
          docker run --rm --entrypoint gcc kvrelay:cuda --version
          docker run --rm --entrypoint python kvrelay:cuda -c \
            'import nixl, torch, triton; assert torch.version.cuda'
