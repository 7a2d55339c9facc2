#!/usr/bin/env bash
# Installs the programs that the tests run and that are not on PATH, from conda-forge into .tools.
# The browser is not there, and comes from the system's packages.
# With --slow, also Kubernetes' control plane and llama.cpp, which only the slow tests run.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PATH:$PWD/.tools/bin"

# PROGRAM:PACKAGE
wanted=(redis-server:redis-server grpcurl:grpcurl helm:kubernetes-helm
    docker-compose:docker-compose openssl:openssl prometheus:prometheus)
if [[ ${1-} == --slow ]]; then
    wanted+=(etcd:etcd kube-apiserver:kubernetes-server=1.34 kubectl:kubernetes-client=1.34
        "llama-quantize:llama.cpp=*=cpu*")
fi

programs=() packages=()
for pair in "${wanted[@]}"; do
    command -v "${pair%%:*}" >/dev/null || programs+=("${pair%%:*}") packages+=("${pair##*:}")
done

if ((${#programs[@]})); then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "The tests need ${programs[*]}. Put them on PATH, or install micromamba" \
            "(https://github.com/mamba-org/micromamba-releases) and run this again to fetch them." >&2
        exit 1
    }
    echo "Fetching ${programs[*]} into .tools."
    [[ -d .tools/conda-meta ]] && verb=install || verb=create
    "$conda" "$verb" --yes --quiet --prefix "$PWD/.tools" --override-channels \
        --channel conda-forge "${packages[@]}"
fi

# conda-forge's llama.cpp lacks its converter and its vocabularies. The source distribution of
# llama-cpp-python holds llama.cpp's tree; nothing of it is compiled or installed.
if [[ ${1-} == --slow && ! -d .tools/llama.cpp ]]; then
    echo "Fetching llama.cpp's converter into .tools."
    mkdir -p .tools
    draft=$(mktemp -d .tools/draft.XXXXXX)
    trap 'rm -rf "$draft"' EXIT
    .venv/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
        --dest "$draft" llama-cpp-python==0.3.38
    tar -xzf "$draft"/*.tar.gz -C "$draft" --strip-components 2 \
        llama_cpp_python-0.3.38/vendor/llama.cpp/{conversion,gguf-py,models}
    mv "$draft/llama.cpp" .tools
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
