// Refusing bad arguments. Python sees a ValueError.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

namespace njt {

// Joins strings and numbers.
template <class... Parts>
std::string message(const Parts&... parts) {
  std::string text;
  auto append = [&](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(message(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace njt
