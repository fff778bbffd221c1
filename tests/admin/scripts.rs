//! What a script cannot do. What it can do is compared with Redis.

use crate::harness::Port;

#[track_caller]
fn assert_all_fail(scripts: &[&str], keys: &[&str], with: &str) {
    let port = Port::start();
    let mut peer = port.connect();
    for script in scripts {
        let reply = peer.call(&[&["EVAL", script, &keys.len().to_string()], keys].concat()).to_string();
        assert!(reply.starts_with('-') && reply.contains(with), "{script}\n  gave {reply}");
        peer.expect("EVAL \"return ('ok'):upper()\" 0 => OK");
    }
}

#[test]
fn a_script_reaches_nothing_outside() {
    let names = "io os require package debug load loadstring loadfile dofile getfenv setfenv coroutine newproxy print";
    let scripts: Vec<_> = names.split(' ').map(|name| format!("return {name}")).collect();
    assert_all_fail(&scripts.iter().map(String::as_str).collect::<Vec<_>>(), &[], "nonexistent global");
    assert_all_fail(&["\x1bLuaQ", "#!lua\x1bLuaQ\n\x1bLuaQ"], &[], "Error compiling");
    assert_all_fail(&["redis.call('del', 'a', 'b')", "redis.call('zunion', 2, 'a', 'rate:x')"], &["a"], "not in KEYS");
    assert_all_fail(&["redis.call('flushall')", "redis.call('eval', 'return', 0)"], &[], "not allowed from script");
}

#[test]
fn a_script_leaves_nothing_for_the_next() {
    let writes = ["x = 1", "_G.x = 1", "redis.call = nil", "rawset(_G, 'x', 1)", "rawset(string, 'upper', 1)"];
    assert_all_fail(&writes, &[], "readonly table");
    assert_all_fail(&["getmetatable('').__index.upper = nil", "setmetatable(_G, nil)"], &[], "user_script");
}

#[test]
fn a_script_cannot_catch_its_way_out_of_its_time() {
    let endless = [
        "while true do end",
        "while true do pcall(function() while true do end end) end",
        "local function spin() while true do end end while true do xpcall(spin, spin) end",
        "local function again() pcall(again) pcall(again) end again()",
        "return pcall(string.find, ('a'):rep(5000), '.-.-.-.-.-b')",
        "return (('a'):rep(5000)):gsub('a*a*a*a*b', '')",
        "error(setmetatable({}, { __tostring = function() while true do end end }))",
        "local t = {} for i = 1, 60 do t = { t, t } end return t",
        "while true do redis.pcall('ping') end",
        "table.insert({}, -2^30, 1)",
    ];
    assert_all_fail(&endless, &["rate:api:1"], "budget");
    assert_all_fail(&endless[..1], &[], "time budget of 5000 ms");
}

#[test]
fn a_script_cannot_catch_its_way_out_of_its_memory() {
    let greedy = [
        "local s = 'x' while true do s = s .. s end",
        "pcall(string.rep, 'x', 1e10) return 1",
        "xpcall(function() return ('x'):rep(1e10) end, function() end) return 1",
    ];
    assert_all_fail(&greedy, &[], "memory budget of 64 MiB");
    assert_all_fail(&["local t = {} t[1] = t return t"], &[], "stack limit");
    assert_all_fail(&["local t = {} t[1] = t return cjson.encode(t)"], &[], "nesting");
}

#[test]
fn a_script_that_holds_a_log_may_not_start_heavy_work() {
    let port = Port::start();
    port.admit("big", 0, 25_000);
    port.connect().expect(
        "EVAL \"return redis.call('zintercard', 1, 'big')\" 2 big rate:api:1 => -ERR a script that holds a 'rate:' key*
         EVAL \"return redis.call('zintercard', 1, 'big')\" 1 big => :25000",
    );
}

#[test]
fn loaded_scripts_outlast_a_flood_of_passing_ones() {
    let port = Port::start();
    let mut peer = port.connect();
    let kept = peer.ask("SCRIPT LOAD \"return 7\"");
    peer.expect("EVAL \"return 1\" 0 => :1");
    (0..50).for_each(|number| _ = peer.call(&["EVAL", &format!("--{}{number}", " ".repeat(200_000)), "0"]));
    peer.expect(&format!("SCRIPT EXISTS {kept} e0e1f9fabfc9d4800c877a703b823ac0578ff8db => [:1 :0]"));
}
