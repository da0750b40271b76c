//! Regions by the thousand use up neither mappings nor the size that a file may have.

use rustix::process::Resource;

use crate::common::*;
use crate::support::system::Usage;
use crate::support::*;

const LEN: usize = 64;

/// Starts a server that has `count` small regions, each with the pattern of its index. Returns their handles too.
fn start_owner(link: &str, count: usize) -> (Echo, Vec<RemoteHandle>) {
    let mut owner = Process::spawn(link, |link| {
        let endpoint = Endpoint::bind(link).unwrap();
        let regions: Vec<_> = (0..Parent::hear().parse().unwrap())
            .map(|index| Memory::holding(&endpoint, Kind::Allocated, &pattern(index, LEN), Access::Read))
            .collect();
        for region in &regions {
            Parent::tell(&region.handle().to_bytes().map(|byte| byte.to_string()).join(" "));
        }
        swallow(&endpoint);
    });
    owner.tell(&count.to_string());
    let parse = |line: String| RemoteHandle::from_bytes(&Vec::from_iter(line.split(' ').flat_map(str::parse::<u8>)));
    let handles = (0..count).map(|_| parse(owner.hear()).unwrap()).collect();
    (Echo::from(owner), handles)
}

/// Has each connection read every region, and returns by how many the mappings grew.
fn mappings_to_read(link: &str, connections: usize, regions: usize) -> usize {
    let ((owner, handles), endpoint) = (start_owner(link, regions), Endpoint::bind(link).unwrap());
    let connections = reach_many(&endpoint, &owner.uri, connections);
    let target = endpoint.allocate(regions * LEN, Access::Local).unwrap();
    let expected: Vec<_> = (0..regions as u64).flat_map(|index| pattern(index, LEN)).collect();
    let before = Usage::ours().shared_mappings;
    for connection in &connections {
        target.copy_in(0, &vec![0; target.len()]).unwrap();
        for (index, &handle) in handles.iter().enumerate() {
            connection.read(Rma::new(&target, handle, LEN).local_offset(index * LEN), Completion::Blocking).unwrap();
        }
        assert!(target.to_vec().unwrap() == expected);
    }
    Usage::ours().shared_mappings - before
}

#[test]
fn connections_to_one_peer_share_the_mappings_of_its_regions() {
    on_shared_memory(|link| {
        let count = size(20, 800);
        let mappings = mappings_to_read(link, count, 100);
        figure(link, format!("{count} connections read 100 regions with {mappings} mappings"));
        assert!(mappings <= 102, "{mappings} mappings");
    });
}

#[test]
fn only_so_many_of_a_peers_regions_stay_mapped() {
    on_shared_memory(|link| {
        let mappings = mappings_to_read(link, size(1, 2), size(17_000, 40_000));
        assert!(mappings <= (16 << 10) + 2, "{mappings} mappings");
    });
}

#[test]
fn allocating_and_dropping_goes_on_past_the_limit_on_a_files_size() {
    each_link_alone(|link| {
        let (limit, rounds) = size((16 * MIB, 100), (1024 * MIB, 5000));
        system::set_limit(Resource::Fsize, Some(limit));
        let pair = Pair::new(link);
        let lasting = pair.server.allocate(MIB, Access::ReadWrite).unwrap();
        let check = |region: &Region, key| {
            write_and_read_back(&pair.client, &pair.to_server, Kind::Registered, region.handle(), key);
            assert!(region.to_vec().unwrap() == pattern(key, MIB));
        };
        let before = Usage::ours();
        for round in 0..rounds {
            let region = pair.server.allocate(MIB, Access::ReadWrite).unwrap();
            if round % 7 == 0 {
                check(&region, round);
            }
        }
        check(&lasting, 0);
        eventually("the old files are closed", || Usage::ours().descriptors <= before.descriptors + 4);
    });
}
