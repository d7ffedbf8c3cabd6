// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.30;

/// @title The baseline design: one transaction per update, which stores its hash and updates the reputation.
/// @dev Optimised with packed storage, one event per update, and a single call that reads the whitelist.
contract PerUpdateLedger {
    struct Client {
        uint32 maxSamples;
        uint32 lastRound;
        uint16 reputation;
        bool quarantined;
    }

    struct WhitelistEntry {
        uint32 client;
        uint64 weight;
    }

    address private immutable _coordinator = msg.sender;
    Client[] private _clients;
    mapping(uint32 round => mapping(uint32 client => bytes32)) public updates;
    mapping(uint32 round => WhitelistEntry[]) private _whitelists;

    event UpdateRecorded(uint32 indexed round, uint32 indexed client, bytes32 update, uint64 weight);

    /// @notice Adds `count` clients, each with a sample cap of `maxSamples`.
    function enrol(uint256 count, uint32 maxSamples) external {
        require(msg.sender == _coordinator);
        for (; count > 0; --count) {
            _clients.push(Client(maxSamples, 0, 1000, false));
        }
    }

    /// @notice Stores the `update` hash of client `number`, applies `score`, and whitelists the client if it passes.
    function record(uint32 round, uint32 number, bytes32 update, uint32 samples, uint16 score) external {
        Client memory client = _clients[number];
        require(msg.sender == _coordinator && round > client.lastRound && score <= 1000);
        client.lastRound = round;
        client.reputation = uint16((uint256(client.reputation) * 7 + uint256(score) * 3) / 10);
        client.quarantined = client.reputation < (client.quarantined ? 600 : 400);
        _clients[number] = client;
        updates[round][number] = update;
        uint64 weight;
        if (!client.quarantined && score >= 500) {
            weight = uint64(samples < client.maxSamples ? samples : client.maxSamples) * client.reputation;
            _whitelists[round].push(WhitelistEntry(number, weight));
        }
        emit UpdateRecorded(round, number, update, weight);
    }

    /// @notice Returns the accepted clients of `round` with their weights.
    function whitelist(uint32 round) external view returns (WhitelistEntry[] memory) {
        return _whitelists[round];
    }
}
