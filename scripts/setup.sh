# Sourced from the top of the checkout, with EXTRAS set. Installs streampca into .venv, once.
if ! cmp -s pyproject.toml ".venv/installed-$EXTRAS"; then
    [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
    .venv/bin/uv pip install --quiet --python .venv/bin/python --editable ".[$EXTRAS]"
    cp pyproject.toml ".venv/installed-$EXTRAS"
fi
PATH="$PWD/.venv/bin:$PATH"
