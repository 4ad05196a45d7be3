#!/bin/bash
# The first process of User-Mode Linux. It serves NFS, mounts it for two hosts, runs pytest and powers off.
# The kernel's command line sets TOOLS (the unpacked Debian packages), REPO and PYTHON. The real host's files are
# read-only here, and there is no network but the one made below.
set -eu
trap 'echo "finished with status $?"; echo o >/proc/sysrq-trigger; sleep 10' EXIT
export PATH=$TOOLS/sbin:$TOOLS/usr/sbin:$TOOLS/bin:$TOOLS/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin
export LD_LIBRARY_PATH=$TOOLS/usr/lib/x86_64-linux-gnu:$TOOLS/lib/x86_64-linux-gnu HOME=/run TMPDIR=/run

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mkdir -p /dev/shm
for folder in /run /var/lib /dev/shm; do mount -t tmpfs tmpfs $folder; done

# An /etc of our own, with rpcbind's user.
mkdir /run/etc
cp /etc/{passwd,group,nsswitch.conf,ld.so.cache} /run/etc
for file in netconfig services protocols rpc; do cp $TOOLS/etc/$file /run/etc 2>/dev/null || cp /etc/$file /run/etc; done
echo '_rpc:x:111:65534::/run:/bin/false' >>/run/etc/passwd
echo '127.0.0.1 localhost server' >/run/etc/hosts
mount --bind /run/etc /etc
hostname server

mkdir -p /run/lib /run/rpcbind /var/lib/nfs/{sm,sm.bak,v4recovery}
ln -s "$TOOLS/usr/lib/uml/modules" /run/lib/modules
ln -s "$(command -v kmod)" /run/modprobe
/run/modprobe --dirname /run --all loop veth nfsd nfsv3 nfsv4

# Each host has a network of its own and reaches the server at another address, so they share no cache.
ip link set lo up
echo 1 >/proc/sys/net/ipv4/ip_forward
declare -A net=([a]=10.0.1 [b]=10.0.2)
for host in a b; do
  ip netns add $host
  ip link add name to-$host type veth peer name eth0 netns $host
  ip address add ${net[$host]}.1/24 dev to-$host
  ip link set to-$host up
  printf '%s\n' "link set lo up" "address add ${net[$host]}.2/24 dev eth0" "link set eth0 up" \
    "route add default via ${net[$host]}.1" | ip -netns $host -batch -
done

truncate --size 400M /run/disk
mkfs.ext4 -q -I 256 /run/disk
mkdir /run/export
mount -o loop /run/disk /run/export
mount -t nfsd nfsd /proc/fs/nfsd
touch /var/lib/nfs/{etab,rmtab}
rpcbind
exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check 10.0.0.0/16:/run/export
rpc.mountd
rpc.nfsd 4
echo Y >/proc/fs/nfsd/v4_end_grace  # no client has anything to reclaim
echo Y >/proc/fs/lockd/nlm_end_grace

# Version 4 tells clients apart by their names. Version 3 keeps its locks within each host, as clusters often mount it.
for host in a b; do
  mkdir -p /run/hosts/$host/{v3,v4.2}
  nsenter --net=/run/netns/$host unshare --uts sh -ec "hostname $host
    mount.nfs ${net[$host]}.1:/run/export /run/hosts/$host/v3 -n -o vers=3,nolock
    mount.nfs ${net[$host]}.1:/ /run/hosts/$host/v4.2 -n -o vers=4.2"
done

cd "$REPO"
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONDONTWRITEBYTECODE=1 OPENBLAS_NUM_THREADS=1
"$PYTHON" -m pytest -q -rA --tb=short --show-capture=no --color=no -p no:cacheprovider -W ignore --confcutdir=tests/store/nfs \
  -k "${ONLY:-}" --durations=5 tests/store/nfs/on_two_hosts.py
