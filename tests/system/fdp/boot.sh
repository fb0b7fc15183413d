# The guest's first process. Its root is the host's, read-only, and /run/job is the one folder that they both write.
/busybox mkdir -p /bin /dev /root
/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do
    case $module in
        *scsi_debug*) insmod "$module" dev_size_mb=64 lbpu=1 ndelay=1000 ;;
        *) insmod "$module" ;;
    esac
done
ip link set lo up

plan9=trans=virtio,version=9p2000.L,msize=524288
mount -t 9p -o "$plan9,ro,cache=loose" root /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t configfs config /root/sys/kernel/config
mount -t devtmpfs dev /root/dev
mkdir -p /root/dev/shm
mount -t tmpfs shm /root/dev/shm
mount -t tmpfs run /root/run
mkdir -m 1777 /root/run/job /root/run/tmp
mount -t 9p -o "$plan9" job /root/run/job

cp /busybox /root/run/
exec switch_root /root /run/busybox sh -c '/bin/sh /run/job/run; echo $? >/run/job/status; /run/busybox poweroff -nf'
