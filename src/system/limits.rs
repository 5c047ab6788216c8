//! The cores, memory and descriptors that this process may use.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The cores that the affinity mask and the cgroup's quota allow.
pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// What libraries go by when they choose their loops: the CPU's model, and the widest vectors that it offers here.
#[cfg(feature = "cluster")]
pub(crate) fn cpu_kind() -> String {
    let description = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name: &str| {
        let mut fields = description.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    };
    let model = ["vendor_id", "cpu family", "model", "CPU implementer", "CPU part"].map(field);
    let vectors =
        ["avx512f", "avx2"].into_iter().find(|&wanted| field("flags").split(' ').any(|flag| flag == wanted));
    let parts = [std::env::consts::ARCH].into_iter().chain(model).chain(vectors);
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join(" ")
}

/// The machine's memory, or the cgroup's limit if that is lower.
pub(crate) fn memory_bytes() -> u64 {
    cgroup_limit_bytes().unwrap_or_else(installed_bytes)
}

/// The cgroup's limit on memory, if it has one below the machine's.
pub(crate) fn cgroup_limit_bytes() -> Option<u64> {
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_memory_bytes(Path::new("/sys/fs/cgroup"), &cgroups).filter(|&limit| limit < installed_bytes())
}

fn installed_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    (machine.totalram as u64).saturating_mul(machine.mem_unit.into())
}

/// The memory of this process that is resident now.
#[cfg(feature = "cli")]
pub(crate) fn resident_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse().ok());
    kibibytes.unwrap_or(0) << 10
}

/// The lowest limit on the process's cgroup and its ancestors, under cgroup v1 or v2. Past `memory.high` a process is
/// not killed, but slowed so much that it misses its heartbeats.
fn cgroup_memory_bytes(mount: &Path, cgroups: &str) -> Option<u64> {
    let hierarchies = cgroups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", path) => Some((mount.to_owned(), path, &["memory.max", "memory.high"][..])),
        ("memory", path) => Some((mount.join("memory"), path, &["memory.limit_in_bytes"][..])),
        _ => None,
    });
    let files = hierarchies.flat_map(|(root, path, files)| {
        let groups = Path::new(path.trim_start_matches('/')).ancestors().map(move |group| root.join(group));
        groups.flat_map(move |group| files.iter().map(move |file| group.join(file)))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

/// Runnable threads on the machine, averaged over the last minute, for each of the machine's cores.
#[cfg(feature = "cluster")]
pub(crate) fn load() -> f64 {
    const LOAD_SCALE: f64 = 65536.0;
    static MACHINE_CORES: LazyLock<usize> = LazyLock::new(|| {
        machine_cores(&fs::read_to_string("/proc/stat").unwrap_or_default()).unwrap_or_else(cores)
    });
    rustix::system::sysinfo().loads[0] as f64 / LOAD_SCALE / *MACHINE_CORES as f64
}

/// The cores that `/proc/stat` lists, whatever the cgroup and the affinity mask allow.
#[cfg(feature = "cluster")]
fn machine_cores(statistics: &str) -> Option<usize> {
    let numbered = statistics.lines().filter_map(|line| line.strip_prefix("cpu")?.chars().next());
    Some(numbered.filter(char::is_ascii_digit).count()).filter(|&count| count > 0)
}

/// Raises the soft limit on open files to the hard one. Every link takes a descriptor, and the usual 1,024 are too few
/// for large groups.
pub(crate) fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// A hash that is the same for processes that share a kernel and a network namespace, and so can share memory.
pub(crate) fn host_id() -> u64 {
    let mut identity = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    identity.extend(namespace.as_os_str().as_encoded_bytes());
    xxhash_rust::xxh3::xxh3_64(&identity)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(feature = "cluster")]
    #[test]
    fn the_load_is_shared_among_all_cores_of_the_machine() {
        assert_eq!(machine_cores("cpu  9 9\ncpu0 1 1\ncpu1 1 1\ncpu17 1 1\nctxt 5\n"), Some(3));
        assert_eq!(machine_cores(""), None);
    }

    #[test]
    fn the_lowest_limit_among_the_ancestors_counts() {
        let mount = tempfile::tempdir().unwrap();
        let limit = |file: &str, text: &str| {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        limit("pods/one/memory.max", "max\n");
        assert_eq!(cgroup_memory_bytes(mount.path(), "0::/pods/one\n"), None);
        limit("pods/memory.max", "4096\n");
        assert_eq!(cgroup_memory_bytes(mount.path(), "0::/pods/one\n"), Some(4096));
        limit("pods/one/memory.high", "2048\n");
        assert_eq!(cgroup_memory_bytes(mount.path(), "0::/pods/one\n"), Some(2048));
        // A v1 container sees its own group at the root of the mount.
        limit("memory/memory.limit_in_bytes", "1024\n");
        assert_eq!(cgroup_memory_bytes(mount.path(), "4:memory:/docker/abc\n1:cpu:/\n"), Some(1024));
    }
}
