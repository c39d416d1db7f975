# scripts/package/rpm stages the files, and defines `staged` and `gpudio_version`.

# Stripping would spoil the module's Rust object, and nothing else needs it.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# The library is off the search path, so it must not satisfy a package that requires NVIDIA's.
%global __provides_exclude ^libcufile
# These scripts add no requirements: gdscheck.py is optional, and DKMS runs the module's scripts.
%global __requires_exclude_from ^/usr/(src/|lib/gpudio/bin/)

Name: gpudio
Version: %{gpudio_version}
Release: 1
Summary: Check, measure and run I/O between files and GPU memory
License: MIT OR Apache-2.0
Requires: gpudio-libcufile = %{version}-%{release}
Suggests: gpudio-dkms

%description
The gpudio command runs programs on gpudio's libcufile, says which route their
data takes and why, and proves and enables volumes for peer-to-peer DMA.

%package libcufile
Summary: Open implementation of cuFile, for I/O between files and GPU memory

%description libcufile
A drop-in libcufile.so.0 and its header. They are installed in folders of their
own, so NVIDIA's library stays as it is.

%package dkms
Summary: Kernel module for peer-to-peer DMA between NVMe drives and GPUs
License: GPL-2.0-only
Requires: dkms, gcc, make
Recommends: gpudio, kernel-devel

%description dkms
The source of gpudio.ko, with its Rust part compiled. DKMS builds it for each
kernel, with only gcc and that kernel's headers.

%install
mkdir -p %{buildroot}
cp -a %{staged}/library/. %{staged}/tool/. %{staged}/module/. %{buildroot}

%posttrans
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    [ ! -d /sys/kernel/gpudio ] || systemctl restart --no-block gpudio-watch.service || :
fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl stop gpudio-watch.service || :
fi

# This runs after the old package's removal, which would otherwise remove a module of the same
# version number.
%posttrans dkms
dkms add -m gpudio -v %{version} || :
dkms install -m gpudio -v %{version} ||
    echo "gpudio.ko was not built. Install kernel-devel-$(uname -r), and run: dkms autoinstall" >&2

%preun dkms
dkms remove -m gpudio -v %{version} --all || :

%files -f %{staged}/tool.files

%files libcufile -f %{staged}/library.files

%files dkms -f %{staged}/module.files
