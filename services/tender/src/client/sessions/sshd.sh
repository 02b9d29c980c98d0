# Serves one SSH connection on stdin and stdout, inside a job. $1 is the public key that may log in.
set -eu
umask 077
sshd=$(PATH=$PATH:/usr/sbin; command -v sshd) || {
    echo "tender: the job's machine or image has no sshd: it needs OpenSSH's server installed, though not running" >&2
    exit 127
}
folder=$(mktemp -d "$TENDER_SANDBOX/ssh.XXXXXX")
trap 'rm -rf "$folder"' EXIT
trap 'exit 129' HUP TERM
ssh-keygen -q -t ed25519 -N '' -f "$folder/host" </dev/null
printf '%s\n' "$1" >"$folder/keys"
# sshd starts each session with an environment of its own.
variables=$(env | grep -E '^(CUDA_|TENDER_|OMP_NUM_THREADS=|TMPDIR=|PATH=)[^"\\]*$' | sed 's/.*/"&"/' | tr '\n' ' ')
"$sshd" -i -e -f /dev/null -h "$folder/host" -o "AuthorizedKeysFile \"$folder/keys\"" -o "SetEnv $variables" \
    -o StrictModes=no -o UsePAM=no -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no \
    -o LogLevel=FATAL -o 'Subsystem sftp internal-sftp'
