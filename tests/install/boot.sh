#!/bin/bash
# In the guest: boots systemd from IMAGE, twice, and runs the checks of units.sh under it.
# `cargo xtask dist --test deb` starts it.
set -eu
: "${TIGHTWIRE_GUEST:?this changes the machine, so it runs only in the guest}"
image=$1 package=$2

/modprobe --all loop ext4 overlay
mkdir -p /debian/{image,changes,root}
mount -o ro,loop "$image" /debian/image
mount -t tmpfs changes /debian/changes
mkdir /debian/changes/{upper,work}
mount -t overlay -o lowerdir=/debian/image,upperdir=/debian/changes/upper,workdir=/debian/changes/work \
    root /debian/root
mkdir -p /debian/root/usr/lib/modules
mount --bind /kernel/lib/modules /debian/root/usr/lib/modules
cp "$package" /debian/root/root/tightwire.deb
cp "$(dirname "$0")"/{support,units}.sh /debian/root/root
# The peers' namespace outlives a boot.
touch /debian/root/root/far
unshare --net=/debian/root/root/far true
# They would only take time.
for unit in getty.target e2scrub_reap.service systemd-logind.service timers.target; do
    ln -s /dev/null "/debian/root/etc/systemd/system/$unit"
done

# systemd has the guest's own network, modules and interrupts, and can power off only itself.
boot_and_run() {
    unshare --mount --pid --cgroup --fork sh -ec '
        cd /debian/root
        mount --rbind /dev dev
        mount -t proc proc proc
        mount -t sysfs sys sys
        mount --move . /
        exec env -i container=guest /busybox chroot . /lib/systemd/systemd --log-target=journal --show-status=no
    ' </dev/null &
    local parent=$! systemd=
    until systemd=$(pgrep --parent $parent) && [ -S "/proc/$systemd/root/run/systemd/private" ]; do
        kill -0 $parent
        sleep 0.5
    done
    nsenter --target "$systemd" --mount --pid --cgroup --root --wd bash /root/units.sh "$1"
    kill -s RTMIN+4 "$systemd"
    wait $parent || true
}

boot_and_run first_boot
boot_and_run second_boot
