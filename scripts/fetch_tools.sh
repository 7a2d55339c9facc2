#!/usr/bin/env bash
# Installs the programs that the tests run and that are not on PATH, from conda-forge into .tools.
# The browser is not there, and comes from the system's packages.
# With --slow, also Kubernetes' control plane, which only the slow tests run.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PATH:$PWD/.tools/bin"

# PROGRAM:PACKAGE
wanted=(redis-server:redis-server grpcurl:grpcurl helm:kubernetes-helm
    docker-compose:docker-compose openssl:openssl prometheus:prometheus)
if [[ ${1-} == --slow ]]; then
    wanted+=(etcd:etcd kube-apiserver:kubernetes-server=1.34 kubectl:kubernetes-client=1.34)
fi

missing=()
for pair in "${wanted[@]}"; do
    command -v "${pair%%:*}" >/dev/null || missing+=("${pair##*:}")
done

if ((${#missing[@]})); then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "The tests need ${missing[*]}. Install them, or micromamba to have them fetched." >&2
        exit 1
    }
    echo "Fetching ${missing[*]} into .tools."
    [[ -d .tools/conda-meta ]] && verb=install || verb=create
    "$conda" "$verb" --yes --quiet --prefix "$PWD/.tools" --override-channels \
        --channel conda-forge "${missing[@]}"
fi

if ! command -v chromium >/dev/null; then
    if ((EUID)) || ! command -v apt-get >/dev/null; then
        echo "The dashboard's tests need chromium on PATH, as from \`apt-get install chromium\`." >&2
        exit 0 # only those tests fail
    fi
    echo "Installing chromium."
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null
fi
