#include "shardkit/base/channel.h"

#include <exception>

#include "shardkit/base/interrupt.h"
#include "shardkit/base/wire.h"

namespace shardkit {
namespace {

/// What travels for one run of ranks: their merged message, or why there is none.
struct Envelope {
  bool failed = false;
  int first_rank = 0;
  std::string_view operation;
  std::string_view body;
};

std::string seal(const Envelope& envelope) {
  return WireWriter()
      .put(envelope.failed)
      .put(envelope.first_rank)
      .put_bytes(envelope.operation)
      .put_bytes(envelope.body)
      .take();
}

Envelope unseal(std::string_view bytes) {
  WireReader in(bytes);
  return {in.get<bool>(), in.get<int>(), in.get_bytes(), in.get_bytes()};
}

std::string merge_envelopes(const Envelope& lower, const Envelope& higher,
                            const Channel::Merge& merge) {
  if (lower.failed) return seal(lower);
  if (higher.failed) return seal(higher);
  try {
    if (lower.operation != higher.operation) {
      fail("ranks are out of step: rank ", lower.first_rank, " is in ", lower.operation,
           " while rank ", higher.first_rank, " is in ", higher.operation,
           "; every rank must make these calls, in the same order");
    }
    return seal({false, lower.first_rank, lower.operation, merge(lower.body, higher.body)});
  } catch (const std::exception& error) {
    return seal({true, lower.first_rank, lower.operation, error.what()});
  }
}

}  // namespace

std::string first_present(std::string_view lower, std::string_view higher) {
  return std::string(lower.empty() ? higher : lower);
}

std::string Channel::combine(std::string_view operation, std::string_view mine,
                             const Merge& merge) {
  std::string bytes;
  try {
    bytes = fold(seal({false, rank_, operation, mine}),
                 [&](std::string_view lower, std::string_view higher) {
                   return merge_envelopes(unseal(lower), unseal(higher), merge);
                 });
  } catch (const PeerError& error) {
    throw PeerError(concat(operation, ": ", error.what()));
  }
  const Envelope result = unseal(bytes);
  if (result.failed) fail(result.body);
  return std::string(result.body);
}

std::vector<std::string> Channel::all_gather(std::string_view operation, std::string_view mine) {
  const std::string all = combine(operation, WireWriter().put_bytes(mine).take(),
                                  [](std::string_view lower, std::string_view higher) {
                                    return std::string(lower).append(higher);
                                  });
  std::vector<std::string> messages;
  for (WireReader in(all); !in.done();) messages.emplace_back(in.get_bytes());
  return messages;
}

std::string Channel::broadcast(std::string_view operation, std::string_view bytes, int root) {
  return combine(operation, rank_ == root ? bytes : std::string_view(), first_present);
}

void Channel::barrier(std::string_view operation) {
  combine(operation, {}, first_present);
}

bool Channel::any(std::string_view operation, bool mine) {
  return !combine(operation, mine ? "1" : "", first_present).empty();
}

bool Channel::all_equal(std::string_view operation, std::string_view mine) {
  const auto if_equal = [](std::string_view lower, std::string_view higher) {
    return std::string(lower == higher ? lower : std::string_view());
  };
  return !combine(operation, mine, if_equal).empty();
}

void Channel::fail_together(std::string_view operation, const std::function<void()>& work) {
  std::string reason;
  std::exception_ptr interrupt;
  const int interrupts = interrupts_so_far();
  try {
    work();
  } catch (const PeerError&) {
    throw;
  } catch (const std::exception& error) {
    reason = concat(operation, ": rank ", rank_, ": ", error.what());
    if (interrupts_so_far() != interrupts) interrupt = std::current_exception();
  }
  reason = combine(operation, reason, first_present);
  // Ctrl-C stays what it is, so that a loop which retries after an Error does not swallow it.
  if (interrupt) std::rethrow_exception(interrupt);
  if (!reason.empty()) fail(reason);
}

}  // namespace shardkit
