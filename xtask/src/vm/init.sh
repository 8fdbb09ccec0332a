#!/busybox sh
# The guest's first process. /mounts lists the shared directories, and /job is what to run.
# Busybox prefers its own commands to those in PATH.
/busybox mount -t proc proc /proc
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys
mkdir -p /run /tmp /var/lib /root /dev/pts
mount -t devpts devpts /dev/pts
ln -s /run /var/run
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 1777 /tmp

for module in /modules/*; do insmod "$module"; done
while read -r tag options directory; do
    mkdir -p "$directory"
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$options" "$tag" "$directory"
done </mounts

export PATH=/usr/sbin:/usr/bin:/tools HOME=/root
echo /modprobe >/proc/sys/kernel/modprobe
/modprobe --all virtio_net igb vmxnet3 tun
ip link set lo up
touch /results/booted

# The first serial port is the kernel's console, and the second the user's terminal.
setsid -c /bin/sh /job <>/dev/ttyS1 >&0 2>&0
echo $? >/results/status
cat /proc/sys/kernel/tainted >/results/tainted
# stty waits until the port has sent all its output.
stty -F /dev/ttyS1 115200
reboot -f
