#!/usr/bin/env bash
# Install the committed package into a fresh environment, from a wheel and then from a git URL, and use it from there.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
git clone --quiet "$repository" source
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
for package in wheels/*.whl "git+file://$repository"; do
    env/bin/pip install --quiet "$package"
    env/bin/pip freeze | grep -iE '^(torch|lightning-thunder|thunder.contracts)\b'
    env/bin/python -m thunder_contracts.examples.train_gpt --steps 2
    env/bin/thunder-contracts doctor
    env/bin/python -c 'import torch; assert torch.compile(torch.sin, backend="thunder_contracts")(torch.zeros(2)).sum() == 0'
    env/bin/pip uninstall --quiet --yes thunder-contracts
done
