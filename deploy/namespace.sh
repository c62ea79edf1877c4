#!/bin/sh
# Creates the namespace and its search attributes if they are missing. It runs at every start.
set -eu

# The server opens its port before it serves, and learns of a new namespace some seconds late.
patiently() {
    for _ in $(seq 30); do
        "$@" && return
        sleep 2
    done
    return 1
}

ensure_namespace() {
    temporal operator namespace describe --namespace default >/dev/null 2>&1 ||
        temporal operator namespace create --namespace default --retention 720h
}

patiently ensure_namespace
for name in EndstopAgent EndstopState EndstopEnding; do
    patiently temporal operator search-attribute create --namespace default --name "$name" --type Keyword
done
patiently temporal operator search-attribute create --namespace default --name EndstopLabels --type KeywordList
