#!/bin/sh
# Creates Temporal's two databases, or brings them up to date, and creates Endstop's. It runs at every start.
set -eu

server="temporal-sql-tool --plugin postgres12 --endpoint postgres --port 5432 --user temporal"

prepare() {
    tool="$server --database $1"
    $tool create-database
    $tool setup-schema --version 0.0
    $tool update-schema --schema-dir "/etc/temporal/schema/postgresql/v12/$2/versioned"
}

prepare temporal temporal
prepare temporal_visibility visibility
# Endstop makes its own tables.
$server --database endstop create-database
