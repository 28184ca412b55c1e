#!/busybox sh
# shellcheck shell=dash disable=SC2154
# The initramfs. The kernel passes the fy_* words of its command line as variables.
set -eu

/busybox mkdir -p /bin /proc /dev /root
/busybox --install -s /bin
export PATH=/bin

for module in /modules/*.ko; do
    insmod "$module"
done
mount -t devtmpfs devtmpfs /dev

# The disk is sparse, so its inode tables already read as zeros.
mount -t ext4 -o noatime,noinit_itable /dev/vda /root
mkdir -p /root/.fireyard /root/dev /root/proc /root/sys
mount -t ext4 -o ro /dev/vdb /root/.fireyard
mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t cgroup2 -o favordynmods,memory_recursiveprot cgroup2 /root/sys/fs/cgroup
mkdir -p /dev/pts /dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs -o mode=1777,nosuid,nodev tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
# Opening one of these nodes loads its module. Each line is like `tun net/tun c10:200`.
grep -hv '^#' /root/.fireyard/lib/modules/*/modules.devname | tr : ' ' |
    while read -r _ name major minor; do
        mkdir -p "$(dirname "/dev/$name")"
        mknod -m 600 "/dev/$name" "${major%%[0-9]*}" "${major#?}" "$minor"
    done
chmod 666 /dev/fuse /dev/net/tun
mount --move /dev /root/dev

# Without this the kernel would look for its modules in the image.
echo /.fireyard/modprobe >/root/proc/sys/kernel/modprobe
# Memory that cannot be had ends in a kill that is reported, whatever the size of the request.
echo 1 >/root/proc/sys/vm/overcommit_memory
echo 65536 >/root/proc/sys/fs/inotify/max_user_watches
echo 1024 >/root/proc/sys/fs/inotify/max_user_instances

ip link set lo up
ip address add "$fy_address" dev eth0
ip link set eth0 up
ip route add default via "$fy_gateway"

exec switch_root /root /.fireyard/busybox sh /.fireyard/supervise "$fy_channel"
