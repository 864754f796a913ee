#!/bin/bash
# Runs `meshkeeper launch` with this script's arguments on every node. SPARES of them are spares.
#   sbatch --nodes=5 --gpus-per-node=8 train.sbatch --nproc-per-node=8 train.py
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
set -euo pipefail

spares=${SPARES:-1}
if [[ ! $spares =~ ^(0|[1-9][0-9]*)$ ]] || ((spares >= SLURM_JOB_NUM_NODES)); then
    echo "SPARES is $spares; set it to a number below the job's $SLURM_JOB_NUM_NODES nodes" >&2
    exit 2
fi
seats=$((SLURM_JOB_NUM_NODES - spares))
export MESHKEEPER_JOB=${MESHKEEPER_JOB:-job-$SLURM_JOB_ID}

if [[ -z ${MESHKEEPER_ADDRESS:-} ]]; then
    folder=$PWD/meshkeeper-$SLURM_JOB_ID
    private=$(mktemp -d)
    trap 'kill ${coordinator:-} 2>/dev/null || true; wait; rm -rf "$private" "$folder"' EXIT
    mkdir -p -m 700 "$folder"

    # Other users can reach the port, so it needs a token.
    python -c 'import secrets; print(secrets.token_hex())' > "$folder/token"
    mkfifo "$private/output"
    meshkeeper-server serve --listen "${COORDINATOR_HOST:-}:0" --metrics 127.0.0.1:0 \
        --token-file "$folder/token" --store "sqlite:$private/meshkeeper.db" > "$private/output" &
    coordinator=$!
    read -r _ _ address _ < "$private/output"    # listening on HOST:PORT, metrics on HOST:PORT
    address=${address%,}

    # For the nodes, and for `meshkeeper diagnose` on a login node.
    {
        echo "export MESHKEEPER_ADDRESS=${COORDINATOR_HOST:-$(hostname)}:${address##*:}"
        echo "export MESHKEEPER_TOKEN=$(cat "$folder/token")"
        echo unset MESHKEEPER_TOKEN_FILE "${!MESHKEEPER_TLS_@}"
    } > "$folder/env"
    source "$folder/env"
fi

if [[ -n ${MESH_FILE:-} ]]; then meshkeeper apply -f "$MESH_FILE"; fi

# srun ends a whole step when it loses touch with one node, even with --no-kill. So each node gets
# a step of its own.
steps=()
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    MESHKEEPER_NODE_NAME=$node srun --export=ALL --nodelist="$node" --nodes=1 --ntasks=1 \
        meshkeeper launch --nnodes="$seats" --drain-status=75 "$@" &
    steps+=($!)
done

# Lost and drained nodes don't fail the job, as long as spares have taken their seats.
succeeded=0
for step in "${steps[@]}"; do
    if wait "$step"; then succeeded=$((succeeded + 1)); fi
done
((succeeded >= seats))
