#!/usr/bin/env bash
# certificates.sh NAME...: writes ca.pem, server.pem and server.key here, for servers with these names or addresses.
set -euo pipefail
[[ $# -gt 0 ]] || { echo "usage: certificates.sh NAME-OR-ADDRESS..." >&2; exit 2; }
umask 077
alt_names=()
for name in "$@"; do
  if [[ $name =~ ^[0-9.]+$ || $name == *:* ]]; then alt_names+=("IP:$name"); else alt_names+=("DNS:$name"); fi
done
create_certificate=(openssl req -x509 -days 825 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes)
"${create_certificate[@]}" -keyout ca.key -out ca.pem -subj "/CN=shipfold CA" -addext keyUsage=critical,keyCertSign
"${create_certificate[@]}" -keyout server.key -out server.pem -subj /CN=nats -CA ca.pem -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
  -addext "subjectAltName=$(IFS=,; echo "${alt_names[*]}")"
chmod a+r ca.pem server.pem
