#!/usr/bin/env bash
# Install the committed package beside a torch that is there, from a wheel and then from a git URL, and use it from there.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
torch=${TORCH:-$(grep '^torch==' "$repository/requirements-newest.txt")}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet --no-compile "$torch" transformers
git clone --quiet "$repository" source
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
for package in "$(echo wheels/*.whl)[gpu]" "thunder-contracts[gpu] @ git+file://localhost$repository"; do
    env/bin/pip install --quiet "$package"
    env/bin/pip freeze | grep -x "$torch"
    env/bin/python -m thunder_contracts.examples.train_gpt --steps 2
    env/bin/thunder-contracts doctor
    env/bin/python - <<'PYTHON'
import torch, transformers

sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
compiled = torch.compile(model, backend="thunder_contracts")
for length in (8, 11, 13):
    ids = torch.randint(64, (2, length))
    gradients = (torch.autograd.grad(run(ids, labels=ids).loss, list(model.parameters())) for run in (compiled, model))
    torch.testing.assert_close(*gradients)
print("A small Llama has eager's gradients through the backend.")
PYTHON
    env/bin/pip uninstall --quiet --yes thunder-contracts
done
